"""`Lender`: read access to memory, for as long as a loan lasts."""

import math
from collections import OrderedDict
from collections.abc import AsyncIterator
from functools import partial

import anyio

import aiordma
from aiordma import rpc

from .._connection import addons
from .._connection.stalls import when_stalled
from .._loop import Changes, despite_cancellation
from . import wire

_REMEMBERED = 1 << 16  # tickets that have ended
_MOST_LEASES = 20  # that renewals can make a loan last


class _Loan:
    def __init__(
        self, memory: aiordma.Buffer, mask: addons.PageMask | None, detail: bytes, lease: float
    ) -> None:
        self.memory, self.mask, self.detail = memory, mask, detail
        self.readers = 0
        self.reader_left = Changes()
        self.on_offer = anyio.CancelScope()
        self._lease = lease
        self._last_deadline = anyio.current_time() + _MOST_LEASES * lease
        self.renew()

    def renew(self) -> None:
        self.on_offer.deadline = min(anyio.current_time() + self._lease, self._last_deadline)


class Lender:
    """Serves `Borrower`s. No read of a loan succeeds with bytes from after `lend` has ended.

    Args:
        patience: Seconds that a reader may move no byte before it is cut off. Also how long one
            waits for a loan that has not begun, since a ticket may overtake the call to `lend`.
    """

    def __init__(self, patience: float, config: aiordma.Config | None = None) -> None:
        self._patience, self._config = patience, config
        self._run = wire.new_ticket()
        self._loans: dict[str, _Loan] = {}  # that take new readers
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._changes = Changes()

    async def listen(self, host: str, port: int = 0) -> wire.Address:
        service = rpc.Service()
        service.handle(wire.BORROW)(self._borrow)
        service.handle(wire.RENEW)(self._renew)
        service.handle(wire.RELEASE)(self._release)
        self._server = await aiordma.serve(service, host, port, config=self._config)
        return wire.Address(host, self._server.port, self._run)

    async def aclose(self) -> None:
        for conn in list(self._server.connections.values()):
            conn.abort()
        for ticket in list(self._loans):
            await self.end(ticket)
        await self._server.shutdown()

    async def lend(
        self,
        ticket: str,
        memory: aiordma.Buffer,
        *,
        mask: addons.PageMask | None = None,
        detail: bytes = b"",
        lease: float = math.inf,
    ) -> bool:
        """Offer `memory` until `end`, a release or the lease's end, and then wait for its readers.

        Returns False if it was the lease that ended the offer.

        Args:
            mask: The only pages of `memory` that can be read.
            detail: For the borrower, such as what those pages hold.
        """
        if ticket in self._ended:
            return True
        self._loans[ticket] = loan = _Loan(memory, mask, detail, lease)
        self._changes.announce()
        try:
            with loan.on_offer:
                await anyio.sleep_forever()
            return ticket in self._ended
        finally:
            await self.end(ticket)
            await despite_cancellation(partial(loan.reader_left.until, lambda: not loan.readers))

    async def end(self, ticket: str) -> None:
        """Let no new reader have the loan, even if `lend` has yet to be called."""
        self._ended[ticket] = None
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)
        if loan := self._loans.pop(ticket, None):
            loan.on_offer.cancel()
        self._changes.announce()

    async def _borrow(self, claim: wire.Claim) -> AsyncIterator[wire.Lent]:
        if (loan := await self._find(claim)) is None:
            return
        conn, grant = rpc.context().connection, None
        # Only aborting is sure to end this handler, which may be waiting for room to send.
        stop_watching = when_stalled(conn, self._patience, conn.abort)
        loan.readers += 1
        try:
            grant = await addons.expose_for_reading(conn, loan.memory, loan.mask)
            yield wire.Lent(grant.remote, loan.detail)
            await anyio.sleep_forever()
        finally:
            try:
                if grant is not None:
                    await despite_cancellation(partial(addons.stop_reads, conn, grant))
            finally:
                stop_watching()
                loan.readers -= 1
                loan.reader_left.announce()

    async def _find(self, claim: wire.Claim) -> _Loan | None:
        if claim.run != self._run:
            return None
        if (ticket := claim.ticket) not in self._loans:
            with anyio.move_on_after(self._patience):
                await self._changes.until(lambda: ticket in self._loans or ticket in self._ended)
        return self._loans.get(ticket)

    async def _renew(self, claims: list[wire.Claim]) -> None:
        for claim in claims:
            if claim.run == self._run and (loan := self._loans.get(claim.ticket)):
                loan.renew()

    async def _release(self, claim: wire.Claim) -> None:
        if claim.run == self._run and len(claim.ticket) == len(self._run):
            await self.end(claim.ticket)
