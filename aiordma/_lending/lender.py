"""`Lender`: read access to memory, for as long as a loan lasts."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

import anyio

import aiordma
from aiordma import rpc

from .._connection import addons
from .._loop import Changes, despite_cancellation, run_all
from . import wire

_REMEMBERED = 1 << 16  # tickets that have ended


@dataclass
class _Loan:
    memory: aiordma.Buffer
    detail: bytes
    lease: float
    lasting: anyio.CancelScope
    grants: list[tuple[aiordma.Connection, aiordma.Grant]] = field(default_factory=list)

    def renew(self) -> None:
        self.lasting.deadline = anyio.current_time() + self.lease


class Lender:
    """Serves `Borrower`s. No read of a loan succeeds with bytes from after `lend` has ended.

    Args:
        patience: Seconds that a borrower waits for a loan which has not begun. A ticket travels by
            another way than the call to `lend`, and may be first.
    """

    def __init__(self, patience: float, config: aiordma.Config | None = None) -> None:
        self._patience, self._config = patience, config
        self._run = wire.new_ticket()
        self._loans: dict[str, _Loan] = {}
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
        self, ticket: str, memory: aiordma.Buffer, detail: bytes = b"", lease: float = math.inf
    ) -> bool:
        """Last as long as the loan does. False if nobody renewed it for `lease` seconds.

        Args:
            detail: For the borrower, such as which part of `memory` is meant.
        """
        if ticket in self._ended:
            return True
        self._loans[ticket] = loan = _Loan(memory, detail, lease, anyio.CancelScope())
        self._changes.announce()
        try:
            with loan.lasting:
                loan.renew()
                await anyio.sleep_forever()
            return ticket in self._ended
        finally:
            await self.end(ticket)
            stops = [partial(addons.stop_reads, *lent) for lent in loan.grants]
            await despite_cancellation(partial(run_all, *stops))

    async def end(self, ticket: str) -> None:
        """Make `lend` return, even if it has yet to be called."""
        self._ended[ticket] = None
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)
        if loan := self._loans.pop(ticket, None):
            loan.lasting.cancel()
        self._changes.announce()

    async def _borrow(self, claim: wire.Claim) -> wire.Lent:
        conn, ticket = rpc.context().connection, claim.ticket
        if claim.run != self._run:
            return wire.Lent(None)
        if ticket not in self._loans:
            with anyio.move_on_after(self._patience):
                await self._changes.until(lambda: ticket in self._loans or ticket in self._ended)
        if (loan := self._loans.get(ticket)) is None:
            return wire.Lent(None)
        loan.renew()
        if (grant := next((grant for to, grant in loan.grants if to is conn), None)) is None:
            grant = await conn.expose(loan.memory, "r")
            if ticket not in self._loans:  # it ended while the memory was being pinned
                await grant.revoke()
                return wire.Lent(None)
            loan.grants.append((conn, grant))
        return wire.Lent(grant.remote, loan.detail)

    async def _renew(self, claim: wire.Claim) -> None:
        if claim.run == self._run and (loan := self._loans.get(claim.ticket)):
            loan.renew()

    async def _release(self, claim: wire.Claim) -> None:
        if claim.run == self._run and len(claim.ticket) == len(self._run):
            await self.end(claim.ticket)
