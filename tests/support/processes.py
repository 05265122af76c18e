"""Peers in other processes, forked from a clean server so that they start quickly."""

import asyncio
import multiprocessing
import os
import signal
from functools import partial

import anyio

import aiordma

from . import fabric
from .helpers import stop_process

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [__name__, "tests.support.roles", "trio", "uvloop", "anyio._backends._asyncio", "structlog"]
)


def run_on(loop, main):
    """Without anyio's runner, as most programs do."""
    if loop == "trio":
        import trio

        return trio.run(main)
    if loop == "uvloop":
        import uvloop

        return uvloop.run(main())
    return asyncio.run(main())


def _run_child(loop, environment, main):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    os.environ.clear()
    os.environ.update(environment)
    fabric.install_from_environment()
    run_on(loop, main)


def _child(role, args, port, config, loop, environment, pipe):
    async def main():
        async with aiordma.connect("127.0.0.1", port, config=config) as conn:
            await role(conn, pipe, *args)

    _run_child(loop, environment, main)


async def in_child(loop, main, *args, status=0):
    """Run the whole of `main(*args)` in another process, which must end with `status`."""
    arguments = loop, dict(os.environ), partial(main, *args)
    process = _context.Process(target=_run_child, args=arguments)
    process.start()
    try:
        await anyio.wait_readable(process.sentinel)
    finally:
        process.kill()
        process.join()
    assert process.exitcode == status
    process.close()


class Peer:
    """A process that runs `role(conn, pipe, *args)`. `conn` here is our end of its connection."""

    def __init__(self, role, args, port, config, loop):
        self.pipe, far_end = _context.Pipe()
        arguments = role, args, port, config, loop, dict(os.environ), far_end
        self.process = _context.Process(target=_child, args=arguments)
        self.process.start()
        far_end.close()

    async def said(self):
        await anyio.wait_readable(self.pipe.fileno())
        return self.pipe.recv()

    def tell(self, word=None):
        self.pipe.send(word)

    def signal(self, number):
        os.kill(self.process.pid, number)

    async def stop(self):
        await stop_process(self.process.pid)

    async def exit_code(self):
        await anyio.wait_readable(self.process.sentinel)
        self.process.join()
        return self.process.exitcode

    def close(self):
        self.process.kill()
        self.process.join()
        self.process.close()
        self.pipe.close()
