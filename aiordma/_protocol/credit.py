"""What a connection's queues have sent or received, and the credit that they have in common."""

from collections.abc import Callable, Sized

from .frames import BOOKKEEPING

UNLIMITED = 1 << 62
_BOOKKEEPING = BOOKKEEPING  # as a C integer


class Traffic:
    """Counts messages in one direction. A queue's count adds to its connection's `total` too."""

    def __init__(self, total: "Traffic | None" = None) -> None:
        self.messages = self.bytes = 0
        self._total = total

    def add(self, count: int, size: int) -> None:
        self.messages += count
        self.bytes += size
        if self._total is not None:
            self._total.messages += count
            self._total.bytes += size


class Balance:
    """The credit that a connection's queues have in common, in one direction.

    Both sides count it, and `_session/shares.py` has the rules. It starts with no limit.
    """

    def __init__(self) -> None:
        self.left = UNLIMITED
        self.was_recalled = False  # by this side, and `left` has not risen since
        self.freed = 0  # the cost of what was taken
        self.due = UNLIMITED  # how much must be freed before `on_due` is called
        self.on_due: Callable[[], object] = _ignore
        self.on_need: Callable[[Account, bool], object] = _ignore


def _ignore(*arguments: object) -> None:
    pass


class Account:
    """What one queue spends: first any credit of its `own`, and then the common `Balance`.

    Own credit that is on its way is counted by the receiver alone. So that never finds less in the
    balance than the sender does.
    """

    def __init__(self, common: Balance, waiters: Sized = ()) -> None:
        self.waiters = waiters  # the tasks in `recv`
        self.id = 0  # this side's number for the queue, while that is open here
        self.own = 0
        self.need = 0  # the cost of a message for which the sender has asked
        self.held = 0  # spent, and neither refunded nor taken
        self.was_read = False
        self._common = common
        self._own_spent = 0

    def covers(self, size: int) -> bool:
        return size + _BOOKKEEPING - self.own <= self._common.left

    def spend(self, cost: int) -> None:
        self.held += cost
        self.need = 0
        if self.own:
            own = min(cost, self.own)
            self.own -= own
            self._own_spent += own
            cost -= own
        self._common.left -= cost

    def _unspend(self, cost: int) -> int:
        """Returns how much of it counts as own credit."""
        own = min(cost, self._own_spent)
        self._own_spent -= own
        self.held -= cost
        return own

    def refund(self, cost: int) -> None:
        own = self._unspend(cost)
        self.own += own
        self._common.left += cost - own
        self._common.was_recalled = False

    def refund_peer(self, cost: int) -> None:
        """On the receiving side, where the listener must hear of it."""
        self.refund(cost)
        self._common.on_due()
        self.review(False)

    def release(self, cost: int) -> None:
        """Messages of that cost have been taken or dropped."""
        self._common.freed += cost - self._unspend(cost)
        self.was_read = True
        if self._common.freed >= self._common.due:
            self._common.on_due()
        if self.need and not self.held:
            self.review(False)

    def can_release_quietly(self, cost: int) -> bool:
        """Whether `release` is sure to call nothing back."""
        return not self.need and self._common.freed + cost < self._common.due

    def review(self, is_awaited: bool) -> None:
        if self.need:
            self._common.on_need(self, is_awaited)

    def dissolve(self) -> int:
        """Make all its own credit common, spent or not. Returns how much that is."""
        moved = self.own + self._own_spent
        self._common.left += self.own
        self._common.was_recalled &= not self.own
        self.own = self._own_spent = self.need = self.id = 0
        return moved
