"""Handing each incoming frame to the queues, grants, transfers or session of its connection."""

from collections.abc import Callable

from .._base.errors import ProtocolError
from .._loop import Stop
from .._protocol.frames import Destination, Frame, Kind, pack
from .._protocol.framing import Parser
from .._queues.table import QueueTable
from .._remote_memory.table import GrantTable
from .._remote_memory.transfers import Transfers
from .._session.session import Session
from .._transports.link import Landing


class Router:
    """Hands each frame from the link to the part of the connection that owns it.

    It is the link's `Sink`, so it runs in the loop's callbacks, and never waits. A frame that
    breaks the protocol raises `ProtocolError`, which the link reports, ending the connection.
    """

    def __init__(
        self, session: Session, queues: QueueTable, grants: GrantTable, transfers: Transfers
    ) -> None:
        self._session = session
        self._grants = grants
        self._transfers = transfers
        locators: dict[int, Callable[[int, int, int], Destination]] = {
            Kind.PIECE: lambda id, at, length: queues.of_peer(id).receiver.assembler.locate(
                at, length
            ),
            Kind.WRITE_DATA: grants.locate_write,
            Kind.READ_DATA: transfers.framed.reads.locate,
        }
        handlers: dict[int, Callable[[Frame], object]] = {
            Kind.PIECE: lambda frame: None,  # a placement checks its memory again at the end
            Kind.WRITE_DATA: grants.write_lost,
            Kind.READ_DATA: transfers.framed.reads.frame_lost,
            Kind.OPEN: queues.peer_opened,
            Kind.BEGIN: lambda frame: queues.of_peer(frame.id).receiver.assembler.begin(frame),
            Kind.COMMIT: lambda frame: queues.of_peer(frame.id).receiver.commit(),
            Kind.ABANDON: lambda frame: queues.of_peer(frame.id).receiver.assembler.abandon(),
            Kind.PREFACE: session.prefaces.add,
            Kind.CREDIT: queues.credited,
            Kind.BLOCKED: lambda frame: queues.of_peer(frame.id).receiver.flow.peer_blocked(),
            Kind.ASK: queues.asked,
            Kind.ALLOW: queues.allowed,
            Kind.RECALL: session.allowance.recalled,
            Kind.RETURN: queues.returned,
            Kind.EOF: queues.peer_finished,
            Kind.CLOSE: queues.peer_closed,
            Kind.GOODBYE: lambda frame: session.goodbye_arrived(),
            Kind.FAREWELL: lambda frame: session.farewell_arrived(),
            Kind.REPLY: session.requests.replied,
            Kind.PROGRESS: session.progress.reported,
            Kind.LINK: self._link_signalled,
            Kind.GRANT: transfers.grants.granted,
            Kind.REVOKE: transfers.grants.revoked,
            Kind.WRITE_END: grants.write_ended,
            Kind.READ: grants.read_asked,
            Kind.NOTIFY: grants.notified,
            Kind.NOTIFY_CREDIT: transfers.grants.tags_credited,
            Kind.SYNC: lambda frame: session.outbox.post(pack(Kind.REPLY, frame.id)),
        }
        self.parser = session.parser = Parser(queues.flows, locators, handlers)
        session.when_freed(self.parser.stop)

    def landing(self, kind: int, id: int, table: bytes, length: int) -> Landing | None:
        if kind == Kind.WRITE_DATA:
            return self._grants.landing(id, table, length)
        if kind == Kind.READ_DATA:
            return self._transfers.framed.reads.landing(id, table, length)
        raise ProtocolError(f"it sent a chunk of unknown kind {kind}")

    def _link_signalled(self, frame: Frame) -> None:
        link = self._session.link
        if (listener := link.direct or link.spreader) is not None:
            listener.signalled(frame.payload)

    def writable(self) -> None:
        self._session.outbox.writable()

    def resized(self) -> None:
        self._session.outbox.fast_path.take_sizes_of(self._session.link)

    def signal(self, message: bytes) -> None:
        self._session.outbox.post(pack(Kind.LINK, payload=message))

    def when_stalled(self, seconds: float, callback: Callable[[], object]) -> Stop:
        return self._session.progress.when_stalled(seconds, callback)

    def link_lost(self, cause: Exception) -> None:
        self._session.lost(cause)
