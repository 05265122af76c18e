"""Testing several paths at once, in waves that the dialling side plans with `plan.py`.

A wave takes five steps: the plan, each side's queue pairs, whether they connected, that the test
writes are sent, and whether they arrived. So many dead paths cost no more time than one.
"""

import zlib
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated

import anyio
import msgspec

from ..._base.errors import ProtocolError
from ..._base.log import printable
from ..._protocol.handshake import Ready, Record
from ..._rdma import memlock
from ..handshake import Handshake
from . import path, turn
from .channel import ChannelEnd, FrameChannel
from .history import History
from .path import Endpoints, Pair
from .pipe import RING_BYTES
from .plan import MAX_RAILS, MAX_WAVE, Planner
from .probe import Probe, patience
from .rail import Rail, pin_flush_target
from .survey import Survey

_MAX_WAVES = 16
_LEAST_GRACE = 0.5  # seconds
_TIME_SHARE = 0.7  # of connect_timeout, which leaves time for the next transport

_Index = Annotated[int, msgspec.Meta(ge=0)]
_Indexes = tuple[_Index, _Index]  # into the initiator's endpoints, and the acceptor's


class Plan(Record, frozen=True):
    """A handshake record: pairs to `test` or, with none, the `rails`. The acceptor's is empty."""

    test: Annotated[tuple[_Indexes, ...], msgspec.Meta(max_length=MAX_WAVE)] = ()
    # With `test`, those whose channels to keep, if not all. Without, the frames' rail is first.
    rails: Annotated[tuple[_Indexes, ...], msgspec.Meta(max_length=MAX_RAILS)] = ()
    home: int | None = None  # the rail for all host memory, where that is not to be striped


class Ends(Record, frozen=True):
    """A handshake record: for each pair to test, a channel's end or the reason for none."""

    ends: list[ChannelEnd | str]


class Outcomes(Record, frozen=True):
    """A handshake record: for each pair that is still being tested, why it failed, or nothing."""

    failures: list[str]


async def find_rails(
    handshake: Handshake, survey: Survey, ours: Endpoints, theirs: Endpoints, undo: ExitStack
) -> tuple[list[Rail], FrameChannel | None]:
    """The rails, and the first one's channel. Each side gets the same list."""
    with ExitStack() as always:
        trial = _Trial(handshake, survey, ours, theirs, always)
        pairs, home = await (trial.lead(undo) if handshake.initiator else trial.follow())
        if not pairs:
            return [], None
        channel = trial.channels.pop(pairs[0])
        undo.callback(channel.close)
        rails = [trial.rail(pair) for pair in pairs]
        for number, rail in enumerate(rails if len(rails) > 1 else ()):
            rail.flush_target, page = trial.flush_targets[rail.near.device]
            undo.push(page.pop_all())
            rail.is_automatic, rail.is_home = not trial.named, number == home
        return rails, channel


class _Trial:
    """One side of the tests. What is left in it is freed by `always`."""

    def __init__(
        self,
        handshake: Handshake,
        survey: Survey,
        ours: Endpoints,
        theirs: Endpoints,
        always: ExitStack,
    ) -> None:
        self._handshake = handshake
        self._survey = survey
        self._ours, self._theirs = ours, theirs
        self._always = always
        self._failed_waves = 0
        self._some_work = False
        self._deadline = anyio.current_time() + _TIME_SHARE * handshake.config.connect_timeout
        self.named = bool(ours.named or theirs.named)
        self.channels: dict[Pair, FrameChannel] = {}
        self.flush_targets: dict[str, tuple[tuple[int, int], ExitStack]] = {}
        always.callback(self._keep_only, [])

    def rail(self, pair: Pair) -> Rail:
        route = path.route(*pair, self._handshake.config)
        return Rail(self._survey.devices[pair[0].device], *pair, route)

    async def lead(self, undo: ExitStack) -> tuple[list[Pair], int | None]:
        planner = Planner(self._ours, self._theirs)
        history = History(self._handshake, self._survey.host, planner.pairs)
        while self._has_time() and (wave := planner.next_wave()):
            planner.working.update(await self._run(wave, [], history))
        rails, home = planner.rails(), None
        if rails:
            takers = planner.for_frames(rails)
            best = takers[0]
            if len(takers) > 1:
                # The address sets apart the first processes of different hosts.
                start = zlib.crc32(best[0].gid) + best[0].lid + undo.enter_context(turn.held())
                takers = takers[start % len(takers) :] + takers[: start % len(takers)]
            crossings = await self._cross(planner, rails, takers[0], history)
            # If there are too many, the cards that are beside no GPU go.
            rails = list(dict.fromkeys([*takers, *crossings, *rails]))[:MAX_RAILS]
            if self._ours.frugal or self._theirs.frugal:
                home = rails.index(best)
        await self._handshake.swap(Plan(rails=self._indexes(rails), home=home))
        return rails, home

    async def _cross(
        self, planner: Planner, rails: list[Pair], first: Pair, history: History
    ) -> list[Pair]:
        """Those of the pairs between GPUs' cards that work. Hosts test them once, not each time."""
        rest, size = planner.crossings(rails), min(len(planner.for_frames(rails)), MAX_WAVE)
        working: list[Pair] = []
        while rest and self._has_time():
            wave, rest, size = rest[:size], rest[size:], MAX_WAVE
            untested = [pair for pair in wave if not history.has_worked(pair)]
            passed = await self._run(untested, [first], history)
            working += [pair for pair in wave if pair in passed or pair not in untested]
            if not working:
                break
        return working

    async def _run(self, wave: list[Pair], keep: list[Pair], history: History) -> list[Pair]:
        skipped = {pair: why for pair in wave if (why := history.reason_to_skip(pair))}
        for pair, why in skipped.items():
            self._decline(pair, why)
        if not (wave := [pair for pair in wave if pair not in skipped]):
            return []
        await self._handshake.swap(Plan(self._indexes(wave), self._indexes(keep)))
        failures = await self._test(wave, keep)
        for pair, failure in failures.items():
            history.record(pair, failure)
        return [pair for pair, failure in failures.items() if not failure]

    def _indexes(self, pairs: list[Pair]) -> tuple[_Indexes, ...]:
        ours, theirs = self._ours.endpoints, self._theirs.endpoints
        return tuple((ours.index(near), theirs.index(far)) for near, far in pairs)

    async def follow(self) -> tuple[list[Pair], int | None]:
        for _ in range(_MAX_WAVES):
            plan = await self._handshake.swap(Plan())
            wave, rails = self._pairs(plan.test), self._pairs(plan.rails)
            if rails and rails[0] not in self.channels:
                raise ProtocolError("it chose a path that has not passed its test")
            if len(rails) > 1 and any(near.device not in self.flush_targets for near, _ in rails):
                raise ProtocolError("it chose a card that has not been tested")
            if not wave:
                return rails, plan.home
            if any(pair in self.channels for pair in wave):
                raise ProtocolError("it asked to test a path twice")
            await self._test(wave, rails)
        raise ProtocolError("it asked for too many tests")

    def _pairs(self, indexes: tuple[_Indexes, ...]) -> list[Pair]:
        try:
            pairs = [(self._ours.endpoints[j], self._theirs.endpoints[i]) for i, j in indexes]
        except IndexError:
            raise ProtocolError("it named an endpoint that was not offered") from None
        if len(set(pairs)) < len(pairs) or any(a.fabric != b.fabric for a, b in pairs):
            raise ProtocolError("it named a path that cannot exist")
        return pairs

    async def _test(self, wave: list[Pair], keep: list[Pair]) -> dict[Pair, str]:
        """For each pair that both sides could try: why it failed, or nothing if it passed."""
        if keep:
            self._keep_only(keep)
        ends = await self._swap_ends(wave)
        routes = {pair: self.rail(pair).route for pair in ends}
        failures = dict.fromkeys(ends, "the peer's address did not resolve in time")

        async def connect(pair: Pair) -> bool:
            try:
                await self.channels[pair].connect(routes[pair], ends[pair])
                failures[pair] = ""
            except OSError as error:
                failures[pair] = f"cannot connect the queue pair: {error.strerror or error}"
            return not failures[pair]

        wait = self._first_wait()
        if len(ends) == 1 and not self._some_work:
            # The kernel gives up on one address within a second or so. A longer wait is for a
            # thread, as when hundreds connect at once, and must not condemn the only path.
            wait = max(wait, self._deadline - anyio.current_time() - wait)
        await self._all_at_once([partial(connect, pair) for pair in ends], wait)
        failures = await self._agree(failures)
        probes = {
            pair: Probe(self._handshake, self.channels[pair], routes[pair])
            for pair, failure in failures.items()
            if not failure
        }
        await self._handshake.swap(Ready())  # so that a busy peer is not taken for a dead path
        await self._all_at_once([probe.wait for probe in probes.values()], self._first_wait())
        failures |= await self._agree({pair: probe.finish() for pair, probe in probes.items()})
        self._some_work |= not all(failures.values())
        self._failed_waves += not self._some_work
        return failures

    async def _swap_ends(self, wave: list[Pair]) -> dict[Pair, ChannelEnd]:
        mine = [await self._open(pair) for pair in wave]
        theirs = (await self._handshake.swap(Ends(mine))).ends
        if len(theirs) != len(wave):
            raise ProtocolError("it answered for other paths than were planned")
        ends = {}
        for pair, here, there in zip(wave, mine, theirs, strict=True):
            if isinstance(here, str):
                self._decline(pair, here)
            elif isinstance(there, str):
                self._decline(pair, _from_peer(there))
            else:
                ends[pair] = there
        return ends

    async def _open(self, pair: Pair) -> ChannelEnd | str:
        driver, device = self._handshake.driver, self._survey.devices[pair[0].device]
        if len(self.channels) > 1 and not (self.named or memlock.can_spare(2 * RING_BYTES)):
            return "there is too little locked memory for a further path"
        may_get_several_rails = self._ours.has_several or self._theirs.has_several
        try:
            if may_get_several_rails and device.name not in self.flush_targets:
                page = self._always.enter_context(ExitStack())
                self.flush_targets[device.name] = await pin_flush_target(driver, device, page), page
            depth = self._handshake.config.verbs.cq_depth
            self.channels[pair] = await FrameChannel.open(driver, device, depth)
        except OSError as error:
            return f"cannot make a queue pair: {error.strerror or error}"[:400]
        return self.channels[pair].end

    async def _agree(self, mine: dict[Pair, str]) -> dict[Pair, str]:
        """A pair has failed if it has on either side."""
        outcomes = await self._handshake.swap(Outcomes([why[:400] for why in mine.values()]))
        if len(outcomes.failures) != len(mine):
            raise ProtocolError("it answered for other paths than were planned")
        both = zip(mine.items(), outcomes.failures, strict=True)
        failures = {pair: here or (there and _from_peer(there)) for (pair, here), there in both}
        for pair, failure in failures.items():
            if failure:
                self._decline(pair, failure)
        return failures

    def _grace(self) -> float:
        """Once a path works, the others are worth only a short wait, unless they were named."""
        whole = patience(self._handshake, self._failed_waves)
        return whole if self.named else min(whole, max(whole / 4, _LEAST_GRACE))

    def _first_wait(self) -> float:
        return self._grace() if self._some_work else patience(self._handshake, self._failed_waves)

    def _has_time(self) -> bool:
        return anyio.current_time() + 2 * self._first_wait() < self._deadline

    async def _all_at_once(self, steps: list[Callable[[], Awaitable[bool]]], wait: float) -> None:
        async def run(step: Callable[[], Awaitable[bool]]) -> None:
            if await step():
                scope.deadline = anyio.current_time() + self._grace()

        with anyio.move_on_after(wait) as scope:
            async with anyio.create_task_group() as tasks:
                for step in steps:
                    tasks.start_soon(run, step)

    def _decline(self, pair: Pair, reason: str) -> None:
        self._survey.declined[f"{pair[0]} to {pair[1]}"] = reason
        if pair in self.channels:
            self.channels.pop(pair).close()

    def _keep_only(self, keep: list[Pair]) -> None:
        for pair in [pair for pair in self.channels if pair not in keep]:
            self.channels.pop(pair).close()


def _from_peer(reason: str) -> str:
    return f"the peer says: {printable(reason, 400)}"
