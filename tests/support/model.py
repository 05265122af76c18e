"""Both ends of a connection, and what the promises allow them to see. It runs on the loop."""

import itertools
from functools import partial

import anyio

import aiordma

from .helpers import KIB, SLOW, noise
from .interrupting import CANCELLED, Interruption

SLOT = 64 * KIB if SLOW else 1536 * KIB
LONGEST = (300 if SLOW else 3000) * KIB  # of a message
POISON = 0xFF  # put in memory as soon as it is the caller's again
PATIENCE = 120


class Operation:
    def __init__(self, world, call, interruption, ended=lambda outcome: None):
        self.interruption = interruption
        self.done = anyio.Event()
        self.outcome = None
        world.operations.append(self)
        world.tasks.start_soon(self._run, call, ended)

    async def _run(self, call, ended):
        try:
            self.outcome = await self.interruption.run(call)
        except aiordma.Error as error:
            self.outcome = error
        ended(self.outcome)
        self.done.set()


class Direction:
    """One way of one queue."""

    def __init__(self, world, side, name):
        self.world, self.side = world, side
        capacity = 2 if name == "narrow" else None
        self.out = world.conns[side].queue(name, bytes, capacity=capacity)
        self.into = world.conns[1 - side].queue(name, bytes, capacity=capacity)
        self.sizes = []  # by message number
        self.accepted = set()  # `send` returned
        self.refused = set()
        self.must_follow = []  # for each message, those accepted before it was begun
        self.received = set()
        self.may_end = False

    def message(self, number):
        return number.to_bytes(4) + noise(self.sizes[number], number)

    def new_message(self, size):
        self.sizes.append(size)
        self.must_follow.append(set(self.accepted))
        return len(self.sizes) - 1, bytearray(self.message(len(self.sizes) - 1))

    def send(self, sizes, interruption):
        numbers, items = zip(*map(self.new_message, sizes), strict=True)

        def ended(outcome):
            for item in items:
                item[:] = bytes([POISON]) * len(item)
            if outcome is None:
                self.accepted.update(numbers)
            elif outcome is not CANCELLED:
                assert self.world.disturbed, outcome

        for index, number in enumerate(numbers):
            self.must_follow[number].update(numbers[:index])
        call = partial(self.out.send_many, items) if items[1:] else partial(self.out.send, *items)
        return Operation(self.world, call, interruption, ended)

    def send_nowait(self, size):
        number, item = self.new_message(size)
        try:
            self.out.send_nowait(item)
            self.accepted.add(number)
        except aiordma.QueueFull:
            self.refused.add(number)
        except aiordma.Error:
            assert self.world.disturbed

    def recv(self, interruption, has_memory=False):
        if not has_memory:
            return Operation(self.world, self.into.recv, interruption, self._took)
        memory = bytearray(LONGEST + 4)

        async def receive():
            return bytes(await self.into.recv(into=memory))

        def ended(outcome):
            self._took(outcome)
            memory[:] = bytes([POISON]) * len(memory)
            self.world.later(lambda: _assert_untouched(memory))

        return Operation(self.world, receive, interruption, ended)

    def _took(self, outcome):
        if isinstance(outcome, bytes):
            number = int.from_bytes(outcome[:4])
            assert outcome == self.message(number), "whole"
            assert number not in self.received | self.refused, "once"
            self.world.later(partial(self._check_order, number))
            self.received.add(number)
            self.world.order.setdefault(self, []).append(number)
        elif isinstance(outcome, aiordma.EndOfQueue):
            assert self.may_end, "a clean end that nobody asked for"
        elif isinstance(outcome, aiordma.MessageError):
            assert "peer gave up" in str(outcome) and self.may_end, outcome
        elif outcome is not CANCELLED:
            assert self.world.disturbed, outcome

    def _check_order(self, number):
        order = self.world.order[self]
        assert self.must_follow[number] <= set(order[: order.index(number)]), "in order"

    async def drain(self):
        """Until the queue ends. If it ends cleanly, nothing that was accepted may be missing."""
        while isinstance(outcome := await self.world.finish(self.recv(Interruption())), bytes):
            pass
        if isinstance(outcome, aiordma.EndOfQueue):
            assert self.accepted <= self.received, "nothing lost"
        return outcome


class Slot:
    """A piece of one side's memory, which the other reads and writes, one transfer at a time."""

    def __init__(self, world, owner, allocated):
        self.world = world
        self.owner, self.peer = world.conns[owner], world.conns[1 - owner]
        self.memory = memoryview(aiordma.allocate(SLOT) if allocated else bytearray(SLOT))
        self.grant = self.transfer = None
        self.revoked = False
        self.contents = bytes(SLOT)  # or None, while a write may have moved only part
        self.values = itertools.cycle(range(1, 200))

    def check(self):
        now = bytes(self.memory)
        assert POISON not in now, "a write read its source after it had ended"
        assert self.contents in (None, now), "the memory changed after a write or a revoke"

    async def expose(self, interruption):
        await self.revoke(Interruption())
        await self.settle()
        exposing = Operation(
            self.world, partial(self.owner.expose, self.memory, "rw"), interruption
        )
        if isinstance(grant := await self.world.finish(exposing), aiordma.Grant):
            self.grant, self.revoked = grant, False

    async def revoke(self, interruption):
        if self.grant is not None and not self.revoked:
            began = []

            def revoke():
                began.append(True)
                return self.grant.revoke()

            outcome = await self.world.finish(Operation(self.world, revoke, interruption))
            assert outcome in (None, CANCELLED), outcome
            if began:
                self.check()
                self.revoked, self.contents = True, bytes([222]) * SLOT
                self.memory[:] = self.contents

    async def settle(self):
        if self.transfer is not None:
            await self.world.finish(self.transfer)

    async def move(self, write, interruption):
        await self.settle()
        if self.grant is None:
            return None
        self.check()
        local = bytearray([next(self.values)]) * SLOT
        expected, was_revoked = self.contents, self.revoked
        if write and not self.revoked:
            self.contents = None

        def ended(outcome):
            if isinstance(outcome, aiordma.Error):
                assert self.revoked or self.grant._ended or self.world.disturbed, outcome
            elif outcome is not CANCELLED:
                assert not was_revoked, "a revoked grant was used"
                if not write:
                    assert expected in (None, local), "a read saw other bytes"
                elif not self.grant._ended:
                    self.contents = bytes(local)
            local[:] = bytes([POISON]) * SLOT
            self.world.later(lambda: _assert_untouched(local))

        call = partial(self.peer.write if write else self.peer.read, self.grant.remote, local)
        self.transfer = Operation(self.world, call, interruption, ended)
        return self.transfer


def _assert_untouched(local):
    assert local.count(POISON) == len(local), "a call wrote to its destination after it had ended"


class World:
    def __init__(self, conns, tasks):
        self.conns, self.tasks = conns, tasks
        self.operations, self._checks, self.order = [], [], {}
        self.disturbed = False  # by a close or an abort, after which calls may fail
        self.directions = [Direction(self, s, name) for name in ("wide", "narrow") for s in (0, 1)]
        self.slots = [Slot(self, side, allocated) for side in (0, 1) for allocated in (0, 1)]

    def later(self, check):
        self._checks.append(check)

    async def finish(self, operation):
        with anyio.fail_after(PATIENCE):
            await operation.done.wait()
        return operation.outcome

    def cancel(self, index):
        if running := [each for each in self.operations if not each.done.is_set()]:
            running[index % len(running)].interruption.fire()

    async def end_queue(self, index, how):
        direction, self.disturbed = self.directions[index], True
        direction.may_end = True
        await getattr(direction.out, how)()

    def end_connection(self, side, interruption):
        """Without an interruption it aborts."""
        self.disturbed = True
        if interruption is None:
            return self.conns[side].abort()
        for direction in self.directions:
            direction.may_end |= direction.side == side and self.conns[side].is_connected
        return Operation(self, self.conns[side].aclose, interruption)

    async def conclude(self):
        undisturbed = not self.disturbed
        await anyio.wait_all_tasks_blocked()
        for index in range(len(self.directions)):
            await self.end_queue(index, "send_eof")
        for direction in self.directions:
            ending = await direction.drain()
            assert isinstance(ending, aiordma.EndOfQueue) or not undisturbed, ending
        for operation in self.operations:
            await self.finish(operation)
        for slot in self.slots:
            await slot.revoke(Interruption())
        for side in (0, 1):
            await self.finish(self.end_connection(side, Interruption()))
        for check in (*self._checks, *(slot.check for slot in self.slots)):
            check()
        for conn in self.conns:
            statistics = conn.statistics()
            assert not (statistics.grants or statistics.transfers or statistics.pinned_bytes)
