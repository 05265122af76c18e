"""Sending messages by reference on TCP, so that they can use lanes.

The receiver reads the message as it would a grant. That is all that differs from the other
transports: `_queues/outgoing.py` still says when a message counts.
"""

import itertools

from .._memory import Loan, borrow
from .._memory.spans import Spans
from .._memory.views import Flat
from .._protocol.frames import MAY_READ, NUMBER
from .._transports.direct import References, Target
from .framed import FramedTransfers
from .serving import FrameServer, ServedBytes
from .table import GrantTable

_FIRST_OFFER = 1 << 62  # above the serials of grants
_ROUND_TRIPS = 3  # that a reference keeps its sender waiting, where frames would not


class Offers(References):
    """A key is the number under which the `GrantTable` serves the message."""

    def __init__(self, grants: GrantTable, framed: FramedTransfers) -> None:
        self._session = grants.session
        self._servers = grants.offered
        self._read = framed.read
        self._serials = itertools.count(_FIRST_OFFER)

    def lend(self, parts: list[Flat], overlapping: int) -> Loan | None:
        spreader = self._session.link.spreader
        if spreader is None or not spreader.suits(sum(map(len, parts)) + overlapping, _ROUND_TRIPS):
            return None
        return borrow(parts[0] if len(parts) == 1 else parts, False)

    def offer(self, loan: Loan) -> bytes:
        serial = next(self._serials)
        self._servers[serial] = FrameServer(self._session, loan, MAY_READ, None, ServedBytes())
        return NUMBER.pack(serial)

    def take_back(self, key: bytes) -> None:
        if (server := self._servers.pop(NUMBER.unpack(key)[0], None)) is not None:
            server.stop()

    async def transfer(self, target: Target, local: Loan, spans: Spans, *, write: bool) -> bool:
        if local.gpu is not None or len(target.key) != NUMBER.size:
            return False
        (target.serial,) = NUMBER.unpack(target.key)
        await self._read(target, local, spans)
        return True
