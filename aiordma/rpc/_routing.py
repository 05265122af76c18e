"""Choosing a pool's worker for each attempt at a call or a stream."""

import itertools
from collections.abc import Callable

import anyio

import aiordma

from .._base.log import printable
from .._base.timeouts import checked_timeout
from .._loop import Changes
from ._caller import Caller
from ._errors import Unavailable
from ._member import Member
from ._method import Signature
from ._observe import observed

_EAGER_SECONDS = 0.1  # between tries, while a call waits for a worker


class Roster:
    """A pool's members, which its calls choose from while its own tasks keep them connected."""

    def __init__(self, check_open: Callable[[], object], attempt_timeout: float | None) -> None:
        self.check_open = check_open
        self.attempt_timeout = attempt_timeout
        self.members: list[Member] = []
        self.changes = Changes()
        self.waiting = 0  # calls with `wait_for_ready` that have found nobody
        self._choices = itertools.count(1)

    def take(self, able: list[Member]) -> Member:
        member = min(able, key=lambda each: (each.in_flight, each.last_chosen))
        member.last_chosen = next(self._choices)
        member.calls += 1
        return member

    def release(self, member: Member, caller: Caller) -> None:
        member.calls -= 1
        if member.leaving or caller.ended:
            self.changes.announce()

    async def until_needed(self) -> None:
        """A worker that is down is dialled often once a call is waiting."""
        await anyio.sleep(_EAGER_SECONDS)
        await self.changes.until(lambda: self.waiting)

    def nobody(self, label: str | None) -> Unavailable:
        states = "; ".join(
            f"{m.address} is {m.state}, with "
            + (m.error or printable(f"labels {sorted(m.labels)}", 200))
            for m in self.members[:8]
        )
        which = "" if label is None else f" with the label {label!r}"
        return Unavailable(f"no worker{which} is ready: {states or 'the pool is empty'}")


class Route:
    """The attempts of one call or stream. Its timeout counts from the first `choose`."""

    def __init__(
        self,
        roster: Roster,
        method: Signature,
        label: str | None,
        timeout: float | None,
        wait_for_ready: bool,
    ) -> None:
        if label is not None and not isinstance(label, str):
            raise TypeError(f"a label is a string, not {type(label).__name__}")
        self.deadline: float | None = None
        self._roster = roster
        self._method = method
        self._label = label
        self._timeout = checked_timeout(timeout)
        self._waits = wait_for_ready
        self._tried: list[Caller | None] = []
        self._failure: Exception | None = None

    def allowance(self) -> float | None:
        """Seconds for one attempt."""
        if self.deadline is None:
            return self._roster.attempt_timeout
        left = self.deadline - anyio.current_time()
        return min(left, self._roster.attempt_timeout or left)

    def goes_on_after(self, error: Exception) -> bool:
        if isinstance(error, Unavailable):
            self._failure = self._failure or error  # it must not hide an attempt that may have run
            return True
        self._failure = error
        is_late = self.deadline is not None and anyio.current_time() >= self.deadline
        may_have_run = isinstance(error, aiordma.BrokenError | TimeoutError)
        return may_have_run and self._method.idempotent and not is_late

    async def choose(self) -> tuple[Member, Caller]:
        """The next worker, which must be released. With none left, it raises why."""
        if self._timeout is not None and self.deadline is None:
            self.deadline = anyio.current_time() + self._timeout
        member = self._roster.take(self._able() or await self._wait())
        assert member.caller is not None
        self._tried.append(member.caller)
        return member, member.caller

    def _able(self) -> list[Member]:
        self._roster.check_open()
        members = self._roster.members
        return [m for m in members if m.serves(self._label) and m.caller not in self._tried]

    async def _wait(self) -> list[Member]:
        roster = self._roster
        with anyio.move_on_after(self.deadline and self.deadline - anyio.current_time()) as scope:
            await (self._until_ready() if self._waits else roster.changes.until(self._is_settled))
        if scope.cancelled_caught:
            cause = self._failure if self._waits and self._failure else roster.nobody(self._label)
            raise TimeoutError(f"the call timed out while waiting: {cause}")
        if able := self._able():
            return able
        if self._failure is not None:
            raise self._failure
        with observed("client", self._method.name, None, {}):
            raise roster.nobody(self._label)

    def _is_settled(self) -> object:
        return self._able() or all(m.state != "connecting" for m in self._roster.members)

    async def _until_ready(self) -> None:
        roster = self._roster
        roster.waiting += 1
        try:
            if roster.waiting == 1:
                roster.changes.announce()
            while not self._able():
                # Nothing tells when a worker that has refused has room again.
                with anyio.move_on_after(_EAGER_SECONDS if self._tried else None):
                    await roster.changes.until(self._able)
                    return
                self._tried.clear()
        finally:
            roster.waiting -= 1
