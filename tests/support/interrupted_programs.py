"""Programs that go on after an interruption, and check that each promise has held."""

from contextlib import suppress

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import rpc
from aiordma._rdma import device
from aiordma.pipeline import Pipeline, Stage

from .helpers import KIB, MIB, lend_everything, noise
from .tracing import Interruption, despite_interruption


async def side_by_side(*calls):
    async with anyio.create_task_group() as tasks:
        for call in calls:
            tasks.start_soon(call)


async def messages(at_each_line):
    async def scenario(near, far, lines):
        large = max(near._session.link.max_whole + 1, 256 * KIB)
        sizes = [1, 40 * KIB, large, 2, 3, 4, 5, 20 * KIB, 6]
        messages = [bytes([number]) * size for number, size in enumerate(sizes)]
        out, back = lend_everything(near).queue("q", bytes, capacity=3), far.queue("q", bytes)
        sent, received, endings = [], [], []

        async def send(call, argument, numbers):
            with suppress(Interruption, aiordma.Error):
                await call(argument)
                sent.extend(numbers)

        async def send_nowait(message):
            out.send_nowait(message)

        async def send_all():
            for number in range(3):
                await send(out.send, messages[number], [number])
            await send(out.send_many, messages[3:7], range(3, 7))
            await send(out.send, messages[7], [7])
            await send(send_nowait, messages[8], [8])
            await despite_interruption(out.send_eof)

        async def receive_all():
            while True:
                try:
                    with suppress(aiordma.QueueEmpty):
                        received.append(back.recv_nowait())
                    received.append(await anext(back))
                except Interruption:
                    pass
                except (aiordma.Error, StopAsyncIteration) as error:
                    return endings.append(type(error))

        with lines.next():
            await side_by_side(receive_all, send_all)
            numbers = [message[0] for message in received]
            assert numbers == sorted(set(numbers))
            assert all(message == messages[message[0]] for message in received)
            missing = set(sent) - set(numbers)
            if endings != [aiordma.BrokenError]:
                assert not missing
            assert all(number > max(numbers, default=-1) for number in missing)

    await at_each_line(scenario)


async def receiving_into(at_each_line):
    async def scenario(near, far, lines):
        size = max(near._session.link.max_whole + 1, 300 * KIB)  # so that it is placed
        out, back = near.queue("q", np.ndarray), far.queue("q", np.ndarray)
        into, received = np.zeros(size, "u1"), []

        async def send_all():
            with suppress(Interruption, aiordma.Error):
                for number in (1, 2):
                    await out.send(np.full(size, number, "u1"))
                    lend_everything(near)
            await despite_interruption(out.send_eof)

        async def receive_all():
            with suppress(aiordma.Error):
                while True:
                    await despite_interruption(lambda: back.recv(into=into))
                    assert into.min() == into.max()
                    received.append(into[0])

        with lines.next():
            await side_by_side(receive_all, send_all)
            assert received == [1, 2][: len(received)]

    await at_each_line(scenario)


async def crowd(at_each_line):
    async def scenario(near, far, lines):
        out, back = near.queue("q", np.ndarray), far.queue("q", np.ndarray)
        received = []

        def sender(number):
            async def send():
                with suppress(Interruption, aiordma.Error):
                    await out.send(np.full(200 * KIB, number, "u1"))

            return send

        async def send_all():
            await side_by_side(*map(sender, range(4)))
            with suppress(aiordma.BrokenError):
                await despite_interruption(near.aclose)

        async def receive():
            with suppress(aiordma.Error):
                while True:
                    received.append(await despite_interruption(back.recv))

        with lines.next():
            await side_by_side(receive, receive, send_all)
            await despite_interruption(far.wait_closed)
            assert all((array == array[0]).all() for array in received)
            assert len({array[0] for array in received}) == len(received)

    await at_each_line(scenario, queue_bytes=512 * KIB)


async def full_listener(at_each_line):
    async def scenario(near, far, lines):
        async def send_all():
            with suppress(Interruption, aiordma.Error):
                for name, size in zip("abbb", (20, 40, 40, 1), strict=True):
                    await near.queue(name, bytes).send(bytes(size * KIB))
            await despite_interruption(out.send_eof)

        async def receive_all():
            with suppress(aiordma.Error):
                while True:
                    await despite_interruption(back.recv)

        near.queue("a", bytes)
        out, back, pool = near.queue("b", bytes), far.queue("b", bytes), far._session.share._pool
        with lines.next():
            await side_by_side(receive_all, send_all)
        far.abort()
        assert not (pool.askers or pool.spare)

    await at_each_line(scenario, listener_bytes=64 * KIB)


async def transfers(at_each_line, make):
    data = noise(128 * KIB)

    async def scenario(near, far, lines):
        memory, into = make(len(data)), bytearray(len(data))
        grant = await far.expose(memory, "rw")
        notified, tags = [], []

        async def move():
            with suppress(Interruption, aiordma.Error):
                await near.write(grant.remote, data, notify=0)
                notified.append(0)
                assert await near.read(grant.remote, into) == data
            for tag in (1, 2):
                with suppress(Interruption, aiordma.Error):
                    await near.write_pages(grant.remote, data, [(1, 1), (3, 3)], KIB, notify=tag)
                    notified.append(tag)
            with suppress(aiordma.BrokenError):
                await despite_interruption(near.aclose)

        async def listen():
            with suppress(aiordma.Error):
                while True:
                    tags.append(await despite_interruption(grant.notified))
                    assert tags[-1] or bytes(memory) == data

        with lines.next():
            await side_by_side(listen, move)
            assert tags == sorted(set(tags))
            assert all(tag > max(tags, default=-1) for tag in set(notified) - set(tags))

    await at_each_line(scenario)


async def bulk(at_each_line):
    data = noise(4 * MIB)

    async def scenario(near, far, lines):
        memory, into = bytearray(len(data)), bytearray(len(data))
        grant = await far.expose(memory, "rw")

        async def move():
            with suppress(Interruption, aiordma.Error):
                await near.write(grant.remote, data, notify=0)
                assert await near.read(grant.remote, into) == data
                # An end that breaks resets its lanes, which the other may see before anything else.
                assert near.statistics().lanes or not (near.is_connected and far.is_connected)
            await despite_interruption(abort, near)

        async def listen():
            with suppress(aiordma.Error):
                while True:
                    await despite_interruption(grant.notified)
                    assert memory == data

        with lines.next():
            await side_by_side(listen, move)

    await at_each_line(scenario, past_exits=False)


async def revoking(at_each_line, make):
    async def scenario(near, far, lines):
        memory, remote = make(64 * KIB), None
        with lines.next():
            with suppress(Interruption, aiordma.Error):
                async with far.expose(memory, "w") as grant:
                    remote = grant.remote
                    await near.write(remote, b"\1" * len(memory))
            memoryview(memory)[:] = bytes(len(memory))
            if remote is not None:
                with pytest.raises(aiordma.Error):
                    await despite_interruption(near.write, remote, b"\2" * len(memory))
            assert not any(memoryview(memory)[:: 4 * KIB])

    await at_each_line(scenario)


async def calls(at_each_line):
    double, service = rpc.Method("double", np.ndarray, np.ndarray), rpc.Service()

    @service.handle(double)
    async def handle(array):
        await anyio.lowlevel.checkpoint()
        return array * 2

    async def scenario(near, far, lines):
        client = rpc.Client(near)

        def caller(number, size):
            async def call():
                with suppress(Interruption, aiordma.Error):
                    reply = await client.call(double, np.full(size, number))
                    assert np.array_equal(reply, np.full(size, 2 * number))

            return call

        async def call_all():
            await side_by_side(caller(1, 1), caller(2, 20 * KIB))
            await caller(3, 1)()
            await despite_interruption(abort, near)

        async def serve():
            try:
                await service(far)
            except* (Interruption, aiordma.Error):
                await despite_interruption(abort, far)

        with lines.next():
            await side_by_side(serve, call_all)

    await at_each_line(scenario, past_exits=False)


async def abort(conn):
    conn.abort()


async def _use_and_end(near, far):
    await near.queue("q", int).send(7)
    assert await far.queue("q", int).recv() == 7
    near.abort()
    far.abort()
    device._open.clear()  # a card that has leaked would never be closed, or opened, again


async def ending(at_each_line):
    async def scenario(near, far, lines):
        await _use_and_end(near, far)
        async with aiordma.listen(port=0) as listener:
            ends = await aiordma.connect("127.0.0.1", listener.port), await listener.accept()
            with lines.next():
                for end in ends:
                    await despite_interruption(abort, end)

    await at_each_line(scenario)


async def dialling(at_each_line, dead_port=None):
    config = aiordma.Config(connect_timeout=1)  # for when the task that was to answer is lost

    async def scenario(near, far, lines):
        await _use_and_end(near, far)
        async with aiordma.listen(port=0) as listener:
            port, opened = dead_port or listener.port, []
            with lines.next():
                try:
                    opened.append(await aiordma.connect("127.0.0.1", port, config=config))
                except* (Interruption, aiordma.Error):
                    pass
            for conn in opened:
                conn.abort()

    await at_each_line(scenario, past_exits=False)


async def runs(at_each_line):
    async def scenario(near, far, lines):
        async with Pipeline(f"127.0.0.1:{server.port}", int, config=aiordma.Config()) as pipeline:

            def runner(number):
                async def run():
                    with suppress(Interruption, aiordma.Error):
                        assert await pipeline.run(number) == -number

                return run

            with lines.next():
                await side_by_side(*map(runner, range(3)))
                await runner(3)()

    stage = Stage(lambda: int.__neg__, int)
    async with aiordma.serve(stage, port=0, config=aiordma.Config()) as server:
        await at_each_line(scenario, past_exits=False)
