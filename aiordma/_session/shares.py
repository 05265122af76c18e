"""Holding all the clients of a listener to `listener_bytes`.

Beside room in its queue's window, a message to a listener needs credit from its connection's
*share*. The listener's side is `Share`, and the client's is `Allowance`. All queues of a connection
spend from one balance, so a new queue waits for no round trip, and a thousand have no more than
one. A client that runs short says ASK, and gets ALLOW once the listener's `Pool` has room.

If that has none, the queue that asked may get credit of its own, beyond the bound: a little at any
time, and enough for the next message while the program waits for that. So no queue ever depends on
another, or on another client.
"""

import bisect
import math
import os
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING

from .._base.errors import ProtocolError
from .._loop import Driver
from .._protocol.credit import Account, Balance
from .._protocol.frames import BOOKKEEPING, Frame, Kind, pack
from .._protocol.inflow import Inflow

if TYPE_CHECKING:
    from .session import Session

_LEAST = 4096  # what each connection, and each queue that is open here, may always have
_LEAST_IF_READ = 64 << 10  # for such a queue once it has been read from, to save round trips
_AHEAD = 32 << 20  # the most that is given beyond what was asked for


class Pool:
    """The bytes of one listener that are in no share.

    A share may have three quarters of what the others leave. So a few can be large, many come to
    be equal, and some room is always left. One message may be larger than that, or than the whole
    pool, but only while the pool is nearly unused.

    Attributes:
        askers: The shares that wait for room, those that need the least first.
        spare: Of each share that has some, the credit that could be recalled.
    """

    def __init__(self, driver: Driver, nbytes: int) -> None:
        self._driver, self._process = driver, os.getpid()
        self.nbytes = self.free = nbytes
        self.most = nbytes * 3 // 4  # that one share counts for
        self.askers: list[Share] = []
        self.spare: dict[Share, int] = {}
        self.spare_bytes = 0

    def serve(self) -> None:
        """Credit is recalled only if that would help, so a client that is busy seldom loses any."""
        while self.askers and self.askers[0].required <= self.free:
            self.askers[0].answer()
        if self.askers and self.askers[0].required <= self.free + self.spare_bytes:
            while self.spare:
                next(iter(self.spare)).recall()

    def unasked(self) -> int:
        """What a share gets without asking. All such credit takes at most half of the pool."""
        return max(_LEAST, min(_AHEAD, (self.free - self.nbytes // 2) // 8))

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def take_back_from_any_thread(self, nbytes: int) -> None:
        def take_back() -> None:
            self.free += nbytes
            self.serve()

        if nbytes and not self.is_inherited:
            self._driver.call_from_thread(take_back)


class Share:
    """One connection's part of a `Pool`. It lasts until all its messages are taken or dropped.

    Attributes:
        nbytes: Its unread messages, and the credit that its client has.
        required: While it is an asker, how much of the pool must be free.
    """

    _session: "Session"

    def __init__(self, pool: Pool) -> None:
        self.balance = Balance()
        self.nbytes = self.required = 0
        self._pool = pool
        self._wanted = 0  # the cheapest message that the client has asked for
        self._answers = 0  # modulo 256. An ASK that has crossed one is repeated if need be
        self._is_open = False
        self.balance.left = pool.unasked()
        self._resize(self.balance.left)

    def open(self, session: "Session") -> None:
        self._session, self._is_open = session, True
        session.share, session.peers_balance = self, self.balance
        self.balance.on_due, self.balance.on_need = self.settle, self._relieve
        self.settle()

    def close(self, accounts: Iterable[Account] = ()) -> None:
        """The client has gone, and its credit with it."""
        self._is_open = False
        self._want(0)
        for account in accounts:
            self.absorb(account)
        self._resize(-self.balance.left)
        self.balance.left = 0
        self.settle()

    def __del__(self) -> None:
        """The program has dropped a connection that had ended, with messages unread."""
        self._pool.take_back_from_any_thread(min(self.nbytes, self._pool.most))

    def settle(self) -> None:
        """Give the pool what the program has taken, and renew that credit if there is room."""
        pool, balance = self._pool, self.balance
        if pool.is_inherited:
            return
        freed, balance.freed = balance.freed, 0
        self._resize(-freed)
        self._want(self._wanted)
        self._count_spare()
        is_renewed = freed and not self._wanted
        pool.serve()  # first, since they have waited
        nbytes = min(max(freed, pool.unasked() - self.nbytes), self._room())
        if is_renewed and self._is_open and nbytes > 0:
            self._allow(nbytes)

    def asked(self, frame: Frame, account: Account, flows: Iterable[Inflow]) -> None:
        if not BOOKKEEPING <= frame.value <= self._session.limits.max_message + BOOKKEEPING:
            raise ProtocolError("it asked for credit for a message that it may not send")
        account.need = frame.value
        if frame.flag == self._answers:
            wanted_before = self._wanted
            self._want(min(wanted_before or frame.value, frame.value))
            self.settle()
            if self._wanted and not wanted_before:
                for flow in [flow for flow in flows if flow.account.need]:
                    self._relieve(flow.account)
        self._relieve(account)

    def answer(self) -> None:
        with self._session.guard:
            wanted, self._answers = self._wanted, (self._answers + 1) % 256
            self._want(0)
            ahead = min(_AHEAD, self._pool.free // 8)
            self._allow(max(wanted, min(wanted + ahead, self._room())))

    def recall(self) -> None:
        with self._session.guard:
            self.balance.was_recalled = True
            self._count_spare()
            self._session.outbox.post(pack(Kind.RECALL))

    def returned(self, frame: Frame) -> None:
        if frame.value > self.balance.left:
            raise ProtocolError("it gave up more credit than it had")
        self.balance.left -= frame.value
        self._resize(-frame.value)
        self.settle()

    def absorb(self, account: Account) -> None:
        """The queue takes no more messages, so its own credit is the connection's from now on."""
        if own := account.dissolve():
            self._resize(own)
            self.settle()

    def _relieve(self, account: Account, is_awaited: bool = False) -> None:
        """If the pool has refused, give the queue credit of its own, provided that it is due."""
        if not (self._wanted and account.need and account.id):
            return
        most = _LEAST_IF_READ if account.was_read else _LEAST
        is_next = not account.held and (is_awaited or account.waiters)
        if is_next or account.held + account.need <= most:
            with self._session.guard:
                nbytes = max(account.need, most - account.held) - account.own
                account.need = 0
                if nbytes > 0:
                    account.own += nbytes
                    self._session.outbox.post(pack(Kind.ALLOW, account.id, nbytes))

    def _room(self) -> int:
        return max(_LEAST - self.nbytes, (3 * self._pool.free - self.nbytes) // 4)

    def _want(self, cost: int) -> None:
        """Take the right place among the askers, or none if `cost` is 0."""
        pool = self._pool
        if self._wanted and self in pool.askers:
            pool.askers.remove(self)
        self._wanted = cost
        if cost:
            self.required = min((self.nbytes + 4 * cost) // 3, pool.most)
            if self.nbytes + cost <= _LEAST:  # which it gets even if the pool is overdrawn
                self.required = -(1 << 62)
            bisect.insort(pool.askers, self, key=attrgetter("required"))

    def _allow(self, nbytes: int) -> None:
        self.balance.left += nbytes
        self.balance.was_recalled = False
        self._resize(nbytes)
        self._count_spare()
        self._session.outbox.post(pack(Kind.ALLOW, 0, nbytes, flag=self._answers))

    def _resize(self, change: int) -> None:
        pool, nbytes = self._pool, self.nbytes + change
        counted = min(nbytes, pool.most) - min(self.nbytes, pool.most)
        self.nbytes, pool.free = nbytes, pool.free - counted
        self.balance.due = max(nbytes // 4, _LEAST // 2 if self._is_open else 1)

    def _count_spare(self) -> None:
        """What an unanswered recall has asked for is not spare, since the client may be frozen."""
        pool, spare = self._pool, self.balance.left - _LEAST
        pool.spare_bytes -= pool.spare.pop(self, 0)
        if spare > 0 and self._is_open and not self.balance.was_recalled:
            pool.spare[self] = spare
            pool.spare_bytes += spare


class Allowance:
    """What this side may send. It has no limit unless the peer is a listener."""

    def __init__(self, post: Callable[[bytes], object]) -> None:
        self.balance = Balance()
        self._post = post
        self._answers = 0
        self._is_recalled = False
        self._wanted = math.inf  # the least that was asked for since the last answer
        self._short: dict[Account, Callable[[], object]] = {}

    def ask(self, account: Account, size: int, try_again: Callable[[], object]) -> None:
        cost, self._short[account] = size + BOOKKEEPING, try_again
        if cost != account.need or cost < self._wanted:
            account.need, self._wanted = cost, min(self._wanted, cost)
            self._post(pack(Kind.ASK, account.id, cost, flag=self._answers))

    def allowed(self, frame: Frame, account: Account | None) -> None:
        """For one queue, or else for all."""
        if frame.value + (self.balance.left if account is None else account.own) > 1 << 62:
            raise ProtocolError("it gave more credit than there can be")
        if account is not None:
            account.own += frame.value
            if (try_again := self._short.pop(account, None)) is not None:
                try_again()
            return
        self.balance.left += frame.value
        self._is_recalled = False
        if frame.flag != self._answers:
            self._answers, self._wanted = frame.flag, math.inf
        short, self._short = self._short, {}
        for try_again in short.values():
            try_again()

    def recalled(self, frame: Frame) -> None:
        self._is_recalled = True
        self.return_spare()

    def return_spare(self) -> None:
        """Call it after a refund too, since the listener recalls the same credit only once."""
        if self._is_recalled and (spare := self.balance.left - _LEAST) > 0:
            self.balance.left = _LEAST
            self._post(pack(Kind.RETURN, value=spare))

    def absorb(self, account: Account) -> None:
        """The peer has closed the queue, and so has done the same."""
        self._short.pop(account, None)
        account.dissolve()
        self.return_spare()
