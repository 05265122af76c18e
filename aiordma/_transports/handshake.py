"""Sending and receiving the handshake's records. `_protocol/handshake.py` defines their bytes."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from .._base.config import Config
from .._base.errors import AuthError, BusyError, ConnectError
from .._base.log import printable
from .._loop import Driver, Stop
from .._protocol.handshake import (
    MAX_RECORD,
    PREAMBLE,
    Attach,
    Keys,
    No,
    Record,
    RecordReader,
    Scope,
    decode,
    encode,
)
from .link import Declined
from .stream import SocketStream, Stream

R = TypeVar("R", bound=Record)


class Doors(dict[str, Callable[[Attach, SocketStream], bool]]):
    """A listener's TCP connections, by id. Each is shown its further sockets, and may take them.

    Attributes:
        listen_again: Once the listener has closed, this accepts further sockets alone, on the
            listening socket that it is given, until the result is called.
    """

    listen_again: Callable[[socket.socket], Stop] | None = None


class PeerDeclined(Declined):
    """The peer declined this transport or path, so this side must not send a refusal as well."""


_ERRORS: dict[Scope, type[Exception]] = {
    "transport": PeerDeclined,
    "connection": ConnectError,
    "secret": AuthError,
    "later": BusyError,
}


class Handshake:
    """One side of a handshake in progress, for `negotiate` and each transport's `open_link`.

    Both sides take the same steps, and send one record at each. Either may send `No` in place of
    its record, which `receive` raises as an error. So the sides stay in step when a transport
    fails, and can go on to the next.
    """

    keys: Keys  # known once the hellos have been swapped
    peer_transports: frozenset[str] = frozenset()  # known once the terms have been

    def __init__(
        self,
        driver: Driver,
        stream: Stream,
        config: Config,
        *,
        initiator: bool,
        doors: Doors | None = None,
        service: str = "",
    ) -> None:
        self.driver = driver
        self.stream = stream
        self.config = config
        self.initiator = initiator
        self.doors = doors
        self.service = service
        self._reader = RecordReader()
        self._preamble = PREAMBLE

    async def send(self, record: Record | None) -> None:
        await self.stream.send(self._preamble + (encode(record) if record else b""))
        self._preamble = b""  # only now, since a cancelled send may be followed by a refusal

    async def _next_body(self, reads_ahead: bool = True) -> bytes:
        while (body := self._reader.next()) is None:
            data = await self.stream.receive(MAX_RECORD if reads_ahead else self._reader.lacks)
            if not data:
                raise EOFError("the other end hung up during the handshake")
            self._reader.unread += data
        return body

    async def receive(self, expected: type[R], *, reads_ahead: bool = True) -> R:
        record = decode(await self._next_body(reads_ahead), expected)
        if isinstance(record, No):
            raise _ERRORS[record.scope](f"the peer says: {printable(record.reason)}")
        return record

    async def swap(self, mine: R) -> R:
        await self.send(mine)
        return await self.receive(type(mine))

    async def decline(self, reason: str) -> None:
        """Send `No` for the next step, and discard the peer's record for that step."""
        await self.send(No(reason[:2000], "transport"))
        await self._next_body()

    async def refuse(self, reason: str, scope: Scope) -> None:
        with suppress(OSError):
            await self.send(No(reason, scope))

    def leftover(self) -> bytes:
        """What was read past the last record."""
        return bytes(self._reader.unread)
