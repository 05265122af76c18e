"""Programs that are signalled, or that exit from a handler. Each runs in a process of its own."""

import signal
import sys
from contextlib import suppress
from traceback import walk_stack

import anyio
import pytest

import aiordma
from aiordma import rpc

from .tracing import Lines


def numbered(number):
    return number.to_bytes(4) * 250_000


def exit_unless_in_the_loop(_, frame):
    """asyncio and trio can lose a task if a handler raises in their own code: try again there."""
    packages = (f.f_globals.get("__name__", "").partition(".")[0] for f, _ in walk_stack(frame))
    owner = next(name for name in packages if name in {"aiordma", "tests", "asyncio", "trio"})
    if owner in {"aiordma", "tests"}:
        sys.exit()
    signal.setitimer(signal.ITIMER_REAL, 50e-6)


async def count_until_terminated(conn, pipe):
    signal.signal(signal.SIGALRM, exit_unless_in_the_loop)
    queue = conn.queue("q", bytes)
    for number in range(1 << 20):
        await queue.send(numbered(number))
        if pipe.poll():
            signal.setitimer(signal.ITIMER_REAL, pipe.recv())


async def ctrl_c_at_each_line(config):
    """It is raised only at an `await`, so the grant ends and the connection goes on."""
    lines = Lines(past_exits=True, strike=lambda: signal.raise_signal(signal.SIGINT))
    memory = aiordma.allocate(8)
    async with (
        aiordma.listen(port=0, config=config) as listener,
        aiordma.connect("127.0.0.1", listener.port, config=config) as near,
        await listener.accept() as far,
    ):
        while not lines.exhausted:
            remote, interrupted = None, False
            try:
                with lines.next():
                    async with far.expose(memory, "w") as grant:
                        remote = grant.remote
                        await near.write(remote, b"1")
                await anyio.wait_all_tasks_blocked()
            except KeyboardInterrupt:
                interrupted = True
            assert interrupted == (lines.place is not None), lines.place
            assert near.is_connected and far.is_connected, lines.place
            assert far.statistics().grants == 0, lines.place
            if remote is not None:
                with pytest.raises(aiordma.AccessError):
                    await near.write(remote, b"2")
    assert lines.struck > 100


async def ctrl_c_in_a_busy_handler(config):
    async def spin(_):
        signal.raise_signal(signal.SIGINT)
        while True:
            pass

    method, service = rpc.Method("spin", None, None), rpc.Service()
    service.handle(method)(spin)
    for handler in (spin, service):
        async with aiordma.serve(handler, port=0, config=config) as server:
            with pytest.raises(KeyboardInterrupt):
                async with aiordma.connect("127.0.0.1", server.port, config=config) as conn:
                    with suppress(aiordma.Error):
                        await rpc.Client(conn).call(method, None)
                    await anyio.sleep_forever()


async def exit_from(where, config):
    async def leave(_):
        sys.exit(3)

    async def leave_in_a_task(conn):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(leave, conn)

    method, service = rpc.Method("exit", None, None), rpc.Service()
    if where == "thread":
        service.handle(method, threads=1)(lambda _: sys.exit(3))
    else:
        service.handle(method)(leave)
    handler = {"handler": leave, "task": leave_in_a_task}.get(where, service)
    async with (
        anyio.create_task_group(),  # which would wrap the exception, if it were raised here
        aiordma.serve(handler, port=0, config=config) as server,
        aiordma.connect("127.0.0.1", server.port, config=config) as conn,
    ):
        with suppress(aiordma.Error):
            await rpc.Client(conn).call(method, None)
        await anyio.sleep_forever()
