"""Random programs on both ends against a model, and a cancellation at every await of every call.

AIORDMA_TEST_EXAMPLES sets how many programs each transport and loop gets.
"""

import itertools
import os
from contextlib import ExitStack, asynccontextmanager

import anyio
import anyio.from_thread
import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import aiordma

from ..support.helpers import KIB, SLOW, lend_everything
from ..support.interrupting import CANCELLED, Interruption, ways
from ..support.model import LONGEST, SLOT, World

EXAMPLES = int(os.environ.get("AIORDMA_TEST_EXAMPLES", 3 if SLOW else 15))
SIZES = [0, 100, 9 * KIB, 40 * KIB, 300 * KIB, *([] if SLOW else [1200 * KIB, LONGEST])]


@asynccontextmanager
async def world_of(configure):
    config = configure(queue_bytes=SIZES[-2] * 2)
    async with aiordma.listen(port=0, config=config) as listener:
        conns = (
            lend_everything(await aiordma.connect("127.0.0.1", listener.port, config=config)),
            await listener.accept(),
        )
    async with anyio.create_task_group() as tasks:
        try:
            yield (world := World(conns, tasks))
            await world.conclude()
        finally:
            for conn in conns:
                conn.abort()


def machine(portal, configure, loop_name, were_cancelled):
    way, index, size = st.sampled_from(ways(loop_name)), st.integers(0, 3), st.sampled_from(SIZES)
    cancelled = st.builds(Interruption, way, st.none() | st.integers(0, 6), st.booleans())
    mature = precondition(lambda self: self.steps > 15)  # or few programs would get far

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.steps, self.stack = 0, ExitStack()
            self.world = self.stack.enter_context(
                portal.wrap_async_context_manager(world_of(configure))
            )

        def do(self, step, *arguments):
            self.steps += 1
            portal.call(step, *arguments)

        def teardown(self):
            self.stack.close()
            were_cancelled.extend(
                operation.outcome is CANCELLED for operation in self.world.operations
            )

        @rule(index=index, sizes=st.lists(size, min_size=1, max_size=3), how=cancelled)
        def send(self, index, sizes, how):
            self.do(self.world.directions[index].send, sizes, how)

        @rule(index=index, size=size)
        def send_nowait(self, index, size):
            self.do(self.world.directions[index].send_nowait, size)

        @rule(index=index, how=cancelled, has_memory=st.booleans())
        def recv(self, index, how, has_memory):
            self.do(self.world.directions[index].recv, how, has_memory)

        @rule(index=index, how=cancelled)
        def expose(self, index, how):
            self.do(self.world.slots[index].expose, how)

        @rule(index=index, write=st.booleans(), how=cancelled)
        def move(self, index, write, how):
            if self.world.slots[index].grant is None:
                self.expose(index, Interruption())
            self.do(self.world.slots[index].move, write, how)

        @rule(index=index, write=st.booleans(), how=cancelled)
        def revoke_during_a_move(self, index, write, how):
            async def both(slot):
                await slot.move(write, Interruption())
                await slot.revoke(how)

            self.do(both, self.world.slots[index])

        @rule(index=st.integers(0, 9))
        def cancel(self, index):
            self.do(self.world.cancel, index)

        @mature
        @rule(index=index, how=st.sampled_from(["send_eof", "aclose"]))
        def end_queue(self, index, how):
            self.do(self.world.end_queue, index, how)

        @mature
        @rule(side=st.integers(0, 1), how=st.none() | cancelled)
        def end_connection(self, side, how):
            self.do(self.world.end_connection, side, how)

    return Machine


@pytest.mark.timeout(240 + 5 * EXAMPLES)
def test_random_programs_keep_the_promises(configure, anyio_backend, loop_name):
    settings = hypothesis.settings(
        max_examples=EXAMPLES,
        stateful_step_count=40,
        phases=[hypothesis.Phase.generate],  # timing differs on a replay, so shrinking misleads
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    were_cancelled = []
    with anyio.from_thread.start_blocking_portal(*anyio_backend) as portal:
        run_state_machine_as_test(
            machine(portal, configure, loop_name, were_cancelled), settings=settings
        )
    assert any(were_cancelled)


async def send(world, how):
    direction = world.directions[2]
    for size in SIZES[:2]:  # so that it has to wait for credit first
        await world.finish(direction.send([size], Interruption()))
    sending = direction.send(SIZES[-1:], how)
    for _ in range(2):
        await world.finish(direction.recv(Interruption()))
    await world.finish(sending)


async def recv(world, how):
    receiving = world.directions[0].recv(how)
    await anyio.wait_all_tasks_blocked()
    await world.finish(world.directions[0].send([100], Interruption()))
    await world.finish(receiving)


def moving(index, write):
    async def move(world, how):
        await (slot := world.slots[index]).expose(Interruption())
        await slot.move(write, how)
        await slot.move(True, Interruption())
        await slot.settle()

    return move


async def revoke(world, how):
    await (slot := world.slots[1]).expose(Interruption())
    for _ in range(2):  # the first opens the lanes, and the second is still running
        await slot.move(True, Interruption())
    await slot.revoke(how)


async def aclose(world, how):
    await world.finish(world.directions[0].send(SIZES[:3], Interruption()))
    await world.finish(world.end_connection(0, how))


CALLS = {
    "send": send,
    "recv": recv,
    "write": moving(0, True),
    "read": moving(0, False),
    "direct write": moving(1, True),
    "direct read": moving(1, False),
    "expose": lambda world, how: world.slots[1].expose(how),
    "aclose": aclose,
}


async def cancel_at_every_await(scenario, configure, loop_name):
    def use_up_the_time_slices():
        """Or a call that need not wait would have no await to be cancelled at."""
        for conn in world.conns:
            while not conn._session.time_slice.is_over():
                pass

    timings = [False] if loop_name == "trio" or SLOW else [False, True]
    for way, late in itertools.product(ways(loop_name), timings):
        for at in itertools.count():
            async with world_of(configure) as world:
                await scenario(world, how := Interruption(way, at, late, use_up_the_time_slices))
            if not how.fired:
                break
        assert at, "the call never waited, so it was never cancelled"


@pytest.mark.anyio
@pytest.mark.parametrize("call", [call for call in CALLS if not (SLOW and "direct" in call)])
async def test_cancelling_at_every_await(configure, loop_name, monkeypatch, call):
    monkeypatch.setattr("aiordma._transports.shm.direct._COPY_PER_SLICE", SLOT // 2)
    await cancel_at_every_await(CALLS[call], configure, loop_name)


@pytest.mark.anyio
@pytest.mark.transports("strict", "verbs")  # on which it waits for the peer to confirm
async def test_cancelling_revoke_at_every_await(configure, loop_name):
    await cancel_at_every_await(revoke, configure, loop_name)
