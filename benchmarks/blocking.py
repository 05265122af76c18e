"""Calls that block, as channels. Each is wrapped in a coroutine that never yields."""

import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import numpy as np

import aiordma
from aiordma import sync

from .harness import Channel, Job, Side
from .memory import touched


def _channel(send: Callable[[Any], Any], recv: Callable[[], Any], message: Any) -> Channel:
    async def sending(message: Any) -> None:
        send(message)

    async def receiving() -> Any:
        return recv()

    return Channel(sending, receiving, message)


@contextmanager
def _connection(side: Side) -> Iterator[sync.Connection]:
    config = aiordma.Config(transports="shm")
    if side.leads:
        with sync.listen(port=0, config=config) as listener:
            side.swap(listener.port)
            conn = listener.accept()
    else:
        conn = sync.connect("127.0.0.1", side.swap(), config=config)
    with conn:
        yield conn


@asynccontextmanager
async def queue(side: Side, size: int) -> AsyncIterator[Channel]:
    with _connection(side) as conn:
        data = conn.queue("data", bytes if size <= 64 else np.ndarray)
        yield _channel(data.send, data.recv, os.urandom(64))


@asynccontextmanager
async def pyzmq(side: Side, size: int) -> AsyncIterator[Channel]:
    import zmq

    with zmq.Context() as context, context.socket(zmq.PAIR) as pair:
        address = f"ipc://@aiordma-bench-{max(os.getpid(), side.swap(os.getpid()))}"
        pair.bind(address) if side.leads else pair.connect(address)
        yield _channel(pair.send, pair.recv, os.urandom(size))


def write(size: int, count: int) -> Job:
    async def job(side: Side) -> float:
        with _connection(side) as conn:
            remotes, memory = conn.queue("remotes", aiordma.RemoteBuffer), touched(size)
            if not side.leads:
                with conn.expose(memory, "w") as grant:
                    remotes.send(grant.remote)
                    return side.swap(0)
            remote = remotes.recv()
            for times in (2, count):
                began = time.perf_counter()
                for _ in range(times):
                    conn.write(remote, memory)
            rate = size * count / (time.perf_counter() - began) / 1e9
            side.swap(0)
            return rate

    return job
