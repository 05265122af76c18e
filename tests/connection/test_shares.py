"""`listener_bytes`: what all the clients of one listener may have unread."""

import gc
import random
from contextlib import suppress

import anyio
import pytest

import aiordma
from aiordma import sync
from aiordma._protocol.frames import Kind, pack

from ..support.helpers import KIB, MIB, background, noise, round_trip, scaled, until
from ..support.processes import in_child

pytestmark = [pytest.mark.anyio, pytest.mark.transports("shm", "tcp", "strict")]
on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])

BOUND = MIB
LEAST = 4 * KIB  # beyond the bound, for each connection and each queue that the listener opens


@pytest.fixture
async def dial(configure):
    """Connects a client to the test's one listener, and returns both ends."""
    listeners, opened = [], []

    async def dial(bound=BOUND):
        if not listeners:
            listeners.append(await aiordma.listen(port=0, config=configure(listener_bytes=bound)))
        opened.append(await aiordma.connect("127.0.0.1", listeners[0].port, config=configure()))
        opened.append(await listeners[0].accept())
        opened[-1].queue("round trip", bytes)
        return opened[-2:]

    dial.forget = opened.remove
    yield dial
    for conn in opened:
        conn.abort()
    await listeners[0].aclose()


def unread(*conns):
    return sum(pair.receiver.flow.unread_bytes for conn in conns for pair in conn._queues.pairs)


async def quiet(*pairs):
    """Until nothing more moves."""
    before = None
    while before != (before := [(unread(far), far.statistics().share_bytes) for _, far in pairs]):
        for pair in pairs * 2:
            await round_trip(*pair)


def count_asks(conn):
    asks, post = [], conn._session.allowance._post
    conn._session.allowance._post = lambda frame: (asks.append(frame[0] == Kind.ASK), post(frame))
    return asks


def freeze(conn):
    """It answers no recall, and so keeps its credit."""
    conn._session.allowance.balance = type(conn._session.allowance.balance)()
    conn._session.allowance.balance.left = 0
    conn._session.allowance._post = lambda frame: None


async def fill_the_pool(dial):
    """With credit that frozen clients have asked for."""
    for _ in range(10):
        near, far = await dial()
        near.queue("q", bytes)
        pool, session = far._session.share._pool, near._session
        freeze(near)
        session.outbox.post(pack(Kind.ASK, 1, max(pool.free * 2 // 3, 128)))
        await until(lambda far=far: far._session.share._answers or far._session.share._wanted)
    assert pool.free < LEAST


@pytest.mark.parametrize("size", [1000, 300 * KIB])
async def test_eager_clients_wait_however_many_queues_they_open(dial, size):
    pairs, messages = [await dial() for _ in range(5)], [noise(size)] * (400 * KIB // size)
    async with anyio.create_task_group() as tasks:
        for near, _ in pairs:
            for name in "abcd":
                tasks.start_soon(near.queue(name, bytes).send_many, messages)
        await quiet(*pairs)
        assert BOUND // 2 < unread(*(far for _, far in pairs)) <= BOUND + len(pairs) * LEAST
        for _, far in reversed(pairs):  # each is read to its end, while the others hold the rest
            for name in "dcba":
                assert [await far.queue(name, bytes).recv() for _ in messages] == messages


@pytest.mark.parametrize("way", ["recv", "waiting already", "into", "nowait"])
async def test_a_program_that_wants_a_message_gets_it_whoever_holds_the_rest(dial, way):
    await fill_the_pool(dial)
    near, far = await dial()
    out, back, message = near.queue("q", bytes), far.queue("q", bytes), noise(BOUND + 1)

    async def receive():
        while way == "nowait":
            with suppress(aiordma.QueueEmpty):
                return back.recv_nowait()
            await anyio.sleep(0.001)
        return await back.recv(into=bytearray(len(message)) if way == "into" else None)

    if way == "waiting already":
        async with background(receive) as received:
            await out.send(message)
            assert await received() == message
    async with background(out.send_many, [message] * 2):
        for _ in range(2):
            await quiet((near, far))
            assert not unread(far)
            assert await receive() == message


@on_one_loop
async def test_each_open_queue_keeps_some_credit(dial):
    await fill_the_pool(dial)
    near, far = await dial()
    async with background(near.queue("never opened", bytes).send_many, [b""] * 1000):
        await quiet((near, far))
        async with background(near.queue("q", bytes).send, bytes(3000)) as sent:
            await quiet((near, far))
            assert not sent.done()
            far.queue("q", bytes)
            assert await sent() is None


@on_one_loop
async def test_one_message_may_exceed_the_bound_and_leaves_room_for_others(dial):
    pairs = [await dial() for _ in range(3)]
    await pairs[0][0].queue("q", bytes).send(bytes(2 * BOUND))
    async with background(pairs[1][0].queue("q", bytes).send, bytes(2 * BOUND)) as second:
        await pairs[2][0].queue("q", bytes).send(bytes(BOUND // 8))
        await quiet(*pairs)
        assert not second.done()
        for _, far in pairs[::2]:
            await far.queue("q", bytes).aclose()
        assert await second() is None


@on_one_loop
async def test_credit_that_idle_clients_hold_is_recalled(dial):
    for _ in range(6):
        near, far = await dial()
        await near.queue("q", bytes).send_many([bytes(BOUND // 16)] * 10)
        for _ in range(10):
            await far.queue("q", bytes).recv()


@on_one_loop
@pytest.mark.transports("shm")
async def test_by_default_eight_batches_of_3_mib_can_be_ahead(dial):
    near, far = await dial(None)
    await near.queue("q", memoryview, capacity=8).send_many([memoryview(bytes(3 * MIB))] * 8)
    await until(lambda: unread(far) == 24 * MIB)


@on_one_loop
async def test_a_few_clients_ask_only_until_their_shares_have_grown(dial):
    for near, far in [await dial(None) for _ in range(3)]:
        asks, message = count_asks(near), bytes(MIB)
        for number in range(scaled(40)):  # each on a new queue, as RPC sends its large payloads
            async with near.queue(str(number), bytes) as out, far.queue(str(number), bytes) as back:
                await out.send(message)
                await back.recv()
        assert not any(asks)
    for name in "ab":
        await near.queue(name, bytes).send_many([message] * 31)
    assert 0 < sum(asks) <= 3 and far.statistics().share_bytes > 62 * MIB


@on_one_loop
@pytest.mark.parametrize("ending", ["read", "closed", "dropped"])
async def test_what_a_client_has_left_behind_counts_until_it_is_gone(dial, ending):
    near, far = await dial()
    await near.queue("q", bytes).send(bytes(BOUND * 2 // 3))
    await near.aclose()
    await far.wait_closed()
    pair = await dial()
    async with background(pair[0].queue("q", bytes).send, bytes(BOUND // 2)) as sent:
        await quiet(pair)
        assert not sent.done()
        if ending == "read":
            await far.queue("q", bytes).recv()
        elif ending == "closed":
            await far.aclose()
        else:
            dial.forget(far)
            del far
            gc.collect()
        assert await sent() is None


@pytest.mark.transports("shm", "tcp", "strict", "verbs")
@pytest.mark.parametrize("seed", range(2))
async def test_no_credit_is_lost_or_made_by_cancelling_and_closing(dial, seed):
    pairs, chance = [await dial(256 * KIB) for _ in range(3)], random.Random(seed)

    async def sometimes_cancelled(call, *arguments):
        with anyio.move_on_after(chance.choice([0, 1e-4, 1e-3, 60])):
            return [await call(*arguments)]

    async def send(queue):
        with suppress(aiordma.BrokenError):
            for _ in range(chance.randrange(12)):
                size = chance.choice([0, 3000, 50_000, 300_000, 1100 * KIB])
                await sometimes_cancelled(queue.send, bytes(size))
        await queue.aclose()

    async def receive(conn, name):
        await anyio.sleep(chance.random() / 500)
        async with conn.queue(name, bytes) as queue:
            with suppress(aiordma.EndOfQueue):
                for _ in range(chance.randrange(30)):
                    await sometimes_cancelled(queue.recv)

    with anyio.fail_after(50):
        async with anyio.create_task_group() as tasks:
            for near, far in pairs:
                for name in map(str, range(scaled(10))):
                    tasks.start_soon(send, near.queue(name, bytes))
                    tasks.start_soon(receive, far, name)
    await quiet(*pairs)
    pool = pairs[0][1]._session.share._pool

    def agree(near, far):
        share, sender = far._session.share, near._session.allowance.balance
        own = near.queue("round trip", bytes)._outflow.account.own
        own -= far.queue("round trip", bytes)._inflow.account.own
        return sender.left + own == share.balance.left == share.nbytes - share.balance.freed

    await until(lambda: not pool.askers and all(agree(*pair) for pair in pairs))
    for _, far in pairs:
        far.abort()
    assert (pool.free, pool.spare_bytes, pool.askers) == (pool.nbytes, 0, [])


@on_one_loop
@pytest.mark.transports("tcp")
@pytest.mark.parametrize(
    ("lie", "cause"),
    [
        (pack(Kind.BEGIN, 1, BOUND), "more than its credit with the listener"),
        (pack(Kind.MESSAGE, 1) * 1000, "more than its credit with the listener"),
        (pack(Kind.ASK, 1, 2**63), "may not send"),
        (pack(Kind.RETURN, 0, BOUND), "more credit than it had"),
        (pack(Kind.ALLOW, 0, 2**63), "more credit than there can be"),
    ],
    ids=range(5),
)
async def test_a_client_is_held_to_its_share(dial, lie, cause):
    liar, victim = await dial()
    liar.queue("q", bytes)
    liar._session.outbox.post(lie)
    await victim.wait_closed()
    with pytest.raises(aiordma.BrokenError, match=cause):
        await victim.queue("q", bytes).send(b"")


@on_one_loop
@pytest.mark.transports("shm")
async def test_a_blocking_recv_gets_its_message_too(configure):
    def run():
        config, message = configure(listener_bytes=BOUND), noise(BOUND)
        with sync.listen(port=0, config=config) as listener:
            near = sync.connect("127.0.0.1", listener.port, config=config)
            with near, listener.accept() as far:
                near.queue("unread", bytes).send(message)
                with pytest.raises(TimeoutError):
                    near.queue("q", bytes).send(message, timeout=0.05)
                back = far.queue("q", bytes)
                with pytest.raises(TimeoutError):
                    back.recv(timeout=0.01)
                near.queue("q", bytes).send(message, timeout=30)
                assert back.recv(timeout=30) == message

    await anyio.to_thread.run_sync(run)


async def crowd_a_slow_handler():
    def peak():
        with open("/proc/self/status") as status:
            return int(status.read().partition("VmHWM:")[2].split()[0]) * KIB

    async def send(conn):
        for size in chance.choices(range(MIB, 4 * MIB, 1000), k=4):
            await conn.queue("q", memoryview).send(source[:size])

    aiordma._memory.blocks._MAX_BYTES = 16 * MIB
    config = aiordma.Config(transports="tcp", listener_bytes=32 * MIB)
    source, chance, pairs = memoryview(noise(4 * MIB)), random.Random(0), []
    async with aiordma.listen(port=0, config=config) as listener:
        for _ in range(24):
            near = await aiordma.connect("127.0.0.1", listener.port, config=config)
            pairs.append((near, await listener.accept()))
    before = peak()
    async with anyio.create_task_group() as tasks:
        for near, _ in pairs:
            tasks.start_soon(send, near)
        await quiet(*pairs)
        for _, far in pairs * 4:
            await far.queue("q", memoryview).recv()
    assert 24 < (grown := (peak() - before) // MIB) < 100, grown  # of 240 MiB that were sent


@on_one_loop
async def test_the_listeners_real_memory_stays_near_the_bound():
    await in_child("asyncio", crowd_a_slow_handler)


@on_one_loop
async def test_a_few_bytes_left_behind_return_to_the_pool_when_taken(dial):
    near, far = await dial()
    await near.queue("q", bytes).send(b"last")
    await until(lambda: unread(far))
    near.abort()
    await far.wait_closed()
    assert await far.queue("q", bytes).recv() == b"last"
    await until(lambda: far.statistics().share_bytes == 0)
