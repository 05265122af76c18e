"""Moving a transfer to other cards when each rail that it could use has a card under suspicion.

Memory is pinned on only some cards, so this may take a new pin here and a new key from the owner.
A transfer that cannot be moved declines, and its bytes then travel in frames.
"""

import time
from collections.abc import Callable
from functools import partial

from ..._loop import Driver
from .choice import Choosers, Resolved
from .lanes import Lanes
from .rail import Avoid, NewKey, Rail, Signal
from .scheduler import Lane, Transfer

_MOST_DETOURS = 3  # of one transfer; each may have cost a timeout


class DetouringLanes(Lanes):
    """`Lanes` for transfers that have keys on only some rails.

    One that must move stays in the scheduler's queue, with no rail, until it is given to `submit`
    with other keys. Meanwhile it is in `stranded`, which `submit` takes it out of.
    """

    def __init__(
        self,
        driver: Driver,
        rails: list[Rail],
        per_rail: int,
        signal: Callable[[Signal], None],
        choosers: Choosers,
        submit: Callable[[Transfer, Resolved], None],
    ) -> None:
        super().__init__(driver, rails, per_rail, signal)
        self.stranded: set[Transfer] = set()
        self._choosers = choosers
        self._submit = submit
        self._awaiting_key: dict[int, list[Transfer]] = {}  # by the peer's grant

    def _working(self) -> int:
        now = time.monotonic()
        return sum((rail.resting_until <= now) << n for n, rail in enumerate(self._rails))

    def _promising(self) -> int:
        """Nothing tells which card of a failed rail is at fault, so avoid both where possible."""
        if (working := self._working()) == self._choosers.every_rail:
            return working
        failed = [rail for n, rail in enumerate(self._rails) if not working >> n & 1]
        near, far = {r.near.device for r in failed}, {r.far.device for r in failed}
        clear = (r.near.device not in near and r.far.device not in far for r in self._rails)
        return sum(is_clear << n for n, is_clear in enumerate(clear)) or working

    def prepare(self, transfer: Transfer) -> int:
        if transfer in self.stranded:
            return 0
        if len(self._rails) > 1:
            usable = transfer.rails & self._promising()
            for number in range(usable.bit_length()):
                if usable >> number & 1:
                    self._open_lanes(number)  # now, since a rail that can open none fails too
            if (good := self._promising()) and not transfer.rails & good:
                self.stranded.add(transfer)
                # Not from inside the scheduler, which is in the middle of posting it.
                self._driver.call_from_thread(partial(self._move, transfer))
                return 0
        return super().prepare(transfer)

    def fault(self, lane: Lane, reason: str) -> None:
        for transfer in (*lane.transfers(), *self.stranded):
            if transfer in self.stranded or not transfer.rails >> lane.rail & 1:
                transfer.faults = 0  # it is leaving that rail, or has left it
        super().fault(lane, reason)

    def rail_failed(self, number: int, reason: str) -> None:
        """The frames are about to move. Until they have, the peer can be told of no address."""
        for rail in self._rails:
            rail.follow_gid(may_readdress=False)
        super().rail_failed(number, reason)

    def _move(self, transfer: Transfer) -> None:
        if transfer.is_idle or transfer.error or transfer.target.revoked:
            return self._resubmit(transfer, None)
        transfer.detours += 1
        if transfer.detours > _MOST_DETOURS:
            return self._resubmit(transfer, None)
        resolved: Resolved = transfer.target.resolved
        good, grant = self._promising(), transfer.target.serial
        for known in (resolved, *resolved[3]):
            if known[1].rails & good:
                return self._resubmit(transfer, known)
        if grant not in self._awaiting_key:
            self._signal(Avoid(self._choosers.every_rail & ~good, grant))
        if grant:
            self._awaiting_key.setdefault(grant, []).append(transfer)
        else:  # a message's key is not worth replacing, but the next message gets a better one
            self._resubmit(transfer, None)

    def new_key(self, reply: NewKey) -> None:
        spare = self._choosers.resolve(reply.key)
        for transfer in self._awaiting_key.pop(reply.grant, ()):
            # The first key stays first, so that transfers return to its rails after their rest.
            if transfer.target.resolved is not None:
                transfer.target.resolved[3][:] = [spare]
            self._resubmit(transfer, spare)

    def _resubmit(self, transfer: Transfer, remote: Resolved | None) -> None:
        layout, rkeys, _, _ = remote or self._choosers.resolve(b"")
        rails = rkeys.rails & self._promising() or rkeys.rails & self._working()
        transfer.faults = 0
        self._submit(transfer, (layout, rkeys, self._choosers.among(rails, owner=False), []))
