from typing import Any

from .._protocol.frames import Frame
from .._session.session import Session
from .framed import FramedTransfers
from .pages import Pages

class PeerGrants:
    def key_continued(self, frame: Frame) -> None: ...
    def granted(self, frame: Frame) -> None: ...
    def revoked(self, frame: Frame) -> None: ...
    def tags_credited(self, frame: Frame) -> None: ...

class Transfers:
    grants: PeerGrants
    framed: FramedTransfers
    running: int
    bytes_written: int
    bytes_read: int
    def __init__(self, session: Session) -> None: ...
    async def run(
        self,
        remote: object,
        memory: Any,
        write: bool,
        notify: int | None,
        stream: object,
        paging: list[tuple[int, int, int, int]] | tuple[Pages, int] | None = None,
    ) -> Any: ...
