"""Real signals, and exceptions that would otherwise escape into the loop."""

import asyncio
import errno
import os
import random
import socket

import anyio
import pytest
import structlog
import trio

import aiordma
from aiordma import rpc

from ..support import signalled
from ..support.helpers import LARGE, ask, background, echo, noise, round_trip, scaled, until
from ..support.processes import in_child

pytestmark = pytest.mark.anyio


@pytest.mark.transports("shm", "tcp")
async def test_a_signal_handler_that_exits_never_doubles_a_message(spawn):
    moments = random.Random(0)
    for _ in range(scaled(int(os.environ.get("AIORDMA_TEST_EXAMPLES", 10)))):
        peer = await spawn(signalled.count_until_terminated)
        queue, expected = peer.conn.queue("q", bytes), 0
        with pytest.raises((aiordma.BrokenError, aiordma.EndOfQueue)), anyio.fail_after(60):
            while True:
                assert await queue.recv() == signalled.numbered(expected)
                if (expected := expected + 1) == 2:
                    peer.tell(moments.uniform(1e-6, 2e-3))
        spawn.forget(peer)


@pytest.mark.parametrize("make", [aiordma.allocate, bytearray])
@pytest.mark.parametrize("entered", [True, False])
async def test_a_signal_just_before_a_grants_exit_is_awaited_still_ends_it(pair, make, entered):
    """Python calls `__aexit__`, runs the signal's handler, and so never awaits the result."""
    near, far = pair
    manager = far.expose(memory := make(8), "w")
    grant = await (manager.__aenter__() if entered else manager)
    await near.write(grant.remote, b"1")
    (manager if entered else grant).__aexit__(None, None, None)
    with pytest.raises(aiordma.AccessError):
        await near.write(grant.remote, b"2")
    assert bytes(memory)[:1] == b"1"
    await until(lambda: grant._released)  # by a task, which may wait for the peer
    memory.close() if make is aiordma.allocate else memory.clear()


@pytest.mark.transports("shm", "tcp", "strict")
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_ctrl_c_waits_for_the_library_and_not_for_the_program(configure):
    await in_child("trio", signalled.ctrl_c_at_each_line, configure())
    await in_child("trio", signalled.ctrl_c_in_a_busy_handler, configure())


@pytest.mark.parametrize("where", ["handler", "task", "call", "thread"])
@pytest.mark.transports("shm")
async def test_a_handler_can_exit_the_program(configure, loop_name, where):
    await in_child(loop_name, signalled.exit_from, where, configure(), status=3)


async def test_a_child_task_that_fails_during_shutdown_is_logged(logs):
    started = anyio.Event()

    async def fail_when_cancelled():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            raise ValueError("in clean-up")

    async def handler(conn):
        opened = trio.open_nursery if trio.lowlevel.in_trio_run() else anyio.create_task_group
        async with opened() as tasks:
            tasks.start_soon(fail_when_cancelled)
            await anyio.sleep_forever()

    async with aiordma.serve(handler, port=0) as server:
        conn = await aiordma.connect("127.0.0.1", server.port)
        await started.wait()
        await server.shutdown()
        conn.abort()
    (entry,) = logs("error")
    assert "in clean-up" in repr(entry["exc_info"])


async def test_logging_that_raises_harms_nothing(configure):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    processors = structlog.get_config()["processors"]
    processors.insert(0, full_disk)
    try:
        async with aiordma.serve(echo, port=0, config=configure()) as server:
            for _ in range(2):
                async with aiordma.connect("127.0.0.1", server.port, config=configure()) as conn:
                    assert await ask(conn) == "hi"
                    with pytest.raises(aiordma.BrokenError):
                        await ask(conn, "fail")
    finally:
        processors.remove(full_disk)


@pytest.mark.transports("tcp")
@pytest.mark.parametrize("code", [errno.EFAULT, errno.ENOBUFS])
@pytest.mark.parametrize("calls_before", [0, 1, 3])
async def test_a_write_that_the_kernel_refuses_ends_every_call(
    make_pair, monkeypatch, code, calls_before
):
    near, far = await make_pair(tcp_lanes=0)
    far.queue("q", bytes)
    await far.queue("earlier", bytes).send(b"whole")
    await round_trip(near, far)
    sendmsg, calls = socket.socket.sendmsg, iter(range(calls_before))

    def refusing(sock, *arguments):
        if next(calls, None) is None:
            raise OSError(code, os.strerror(code))
        return sendmsg(sock, *arguments)

    monkeypatch.setattr(socket.socket, "sendmsg", refusing)
    async with background(near.queue("other", bytes).recv) as waiting:
        with pytest.raises(aiordma.BrokenError, match=os.strerror(code)):
            await near.queue("q", bytes).send(noise(LARGE))
        assert isinstance(await waiting(), aiordma.BrokenError)
    assert await near.queue("earlier", bytes).recv() == b"whole"
    with pytest.raises(aiordma.BrokenError):
        await far.queue("q", bytes).recv()


@pytest.mark.parametrize("eof_first", [False, True])
async def test_a_queue_left_by_an_exception_never_looks_complete(pair, eof_first):
    near, far = pair
    out, back = near.queue("q", bytes), far.queue("q", bytes)
    await round_trip(near, far)
    async with background(out.send, noise(4 * LARGE)) as sending:
        await until(lambda: out.statistics().messages_sent)
        with pytest.raises(KeyError):
            async with out:
                if eof_first:
                    await out.send_eof()
                raise KeyError
        await near.aclose()
        assert isinstance(await sending(), aiordma.ClosedError)
    with pytest.raises(aiordma.BrokenError, match="by an exception"):
        await back.recv()


@pytest.mark.transports("shm")
async def test_a_thread_that_raises_cancelled_error_is_reported_as_that(pair):
    method, service = rpc.Method("m", None, None), rpc.Service()

    @service.handle(method, threads=1)
    def handle(_):
        raise asyncio.CancelledError

    async with background(service, pair[1]):
        with pytest.raises(rpc.RemoteError) as caught:
            await rpc.Client(pair[0]).call(method, None)
    assert caught.value.kind == "CancelledError"
