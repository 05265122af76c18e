"""The far end of ``demo`` and ``bench``, and starting one in a second process."""

import asyncio
import os
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Annotated, Literal

import msgspec

import aiordma

from .._base import services
from .._loop import off_loop
from . import perftest
from .common import run
from .host import Host, buffer_of, describe

MAX_SIZE = 1 << 30


class Order(msgspec.Struct):
    """Exposed memory, and perftest, last until the next order. `count` is of messages."""

    task: Literal["describe", "echo", "swallow", "expose", perftest.Program]
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_SIZE)] = 0
    count: int = 0


def data_queue(conn: aiordma.Connection, size: int) -> aiordma.Queue[bytes | memoryview]:
    """Large messages arrive as views of reused blocks, which saves a copy."""
    kind: object = memoryview if size >= 1 << 18 else bytes
    return conn.queue(f"data {kind}", kind)


@services.provides(services.BENCH)
async def follow_orders(conn: aiordma.Connection, gpu: int | None = None) -> None:
    answers = conn.queue("answers", aiordma.RemoteBuffer | None)
    async with AsyncExitStack() as standing:
        async for order in conn.queue("orders", Order):
            await standing.aclose()
            data, remote = data_queue(conn, order.size), None
            if order.task == "describe":
                await conn.queue("host", Host).send(describe(conn, gpu))
            elif order.task == "echo":
                for _ in range(order.count):
                    await data.send(await data.recv())
            elif order.task == "swallow":
                for _ in range(order.count):
                    await data.recv()
            elif order.task == "expose":
                exposing = conn.expose(buffer_of(bytes(order.size), gpu), "rw")
                remote = (await standing.enter_async_context(exposing)).remote
            else:
                port = None
                if perftest.is_usable(conn, order.task):
                    serving = perftest.far_end(conn, order.task, order.size, order.count)
                    port = await standing.enter_async_context(serving)
                await conn.queue("ports", int | None).send(port)
            await answers.send(remote)


@asynccontextmanager
async def local_partner(
    config: aiordma.Config, gpu: int | None = None
) -> AsyncIterator[tuple[aiordma.Connection, int]]:
    """A connection to a new process, and that process's id. It ends when this one does."""
    secret = secrets.token_hex()
    settings = {
        "AIORDMA_SECRET": secret,
        "AIORDMA_INSECURE": "false",
        "AIORDMA_TRANSPORTS": ",".join(config.transports),
        "AIORDMA_SPIN": repr(config.spin),
    }
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, *([] if gpu is None else [str(gpu)])),
        stdin=pipe,
        stdout=pipe,
        env=os.environ | settings,
        start_new_session=True,  # Ctrl-C is for this process to handle
    )
    assert process.stdin and process.stdout
    try:
        port = await process.stdout.readline()
        if not port:
            raise OSError("the second process did not start")
        config = msgspec.structs.replace(config, secret=secret, insecure=False)
        async with aiordma.connect("127.0.0.1", int(port), config=config) as conn:
            yield conn, process.pid
    finally:
        process.stdin.close()
        await process.wait()


async def _serve_parent(gpu: int | None) -> None:
    if gpu is not None:
        buffer_of(b"0", gpu)  # CUDA takes seconds to start, and the parent's timeouts run later
    async with aiordma.serve(partial(follow_orders, gpu=gpu), port=0) as server:
        print(server.port, flush=True)
        await off_loop(partial(os.read, 0, 1))  # until the parent closes the pipe


if __name__ == "__main__":
    import structlog

    # The parent reports the same warnings, so this side shows only errors.
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(40),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    run(_serve_parent(int(sys.argv[1]) if sys.argv[1:] else None))
