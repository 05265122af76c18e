"""Methods, and a service with a handler for each, that the RPC tests share."""

import math
import os
from typing import Any

import anyio
import msgspec
import numpy as np

from aiordma import rpc


class Job(msgspec.Struct):
    name: str
    data: np.ndarray | None = None
    blob: bytes = b""


ECHO = rpc.Method("echo", Job, Job)
BYTES = rpc.Method("bytes", bytes, bytes)
ANYTHING = rpc.Method("anything", Any, Any)
WHO = rpc.Method("who", None, str, idempotent=True)
HOLD = rpc.Method("hold", str, str)
HOLD_AGAIN = rpc.Method("hold again", str, str, idempotent=True)


def hurry(conn, **timeouts):
    """Shorten a connection's timeouts once it is open, so that a slow machine can still dial."""
    timeouts = timeouts or {"connect_timeout": 0.05}
    conn._session.config = msgspec.structs.replace(conn._session.config, **timeouts)


class Stall:
    """A service whose `hold` calls run until their key is released."""

    def __init__(self, name="", labels=(), **options):
        self.service = service = rpc.Service(labels, **options)
        self.started, self.cancelled, self.deadlines = [], [], []
        self._gates = {}

        async def echo(request):
            return request

        async def who(_):
            return name

        async def hold(key):
            self.started.append(key)
            self.deadlines.append(rpc.context().deadline)
            try:
                await self._gate(key).wait()
            except anyio.get_cancelled_exc_class():
                self.cancelled.append(key)
                raise
            return name

        for method in (ECHO, BYTES, ANYTHING):
            service.handle(method)(echo)
        service.handle(WHO)(who)
        service.handle(HOLD)(hold)
        service.handle(HOLD_AGAIN)(hold)

    def _gate(self, key):
        return self._gates.setdefault(key, anyio.Event())

    def release(self, key):
        self._gate(key).set()


async def load_then_work(conn, pipe):
    """A role: blocks its loop twice before it starts a service, and each time until it is told."""
    for _ in range(2):
        pipe.send("loading")
        pipe.recv()
        await anyio.sleep(0.01)
    await Stall("loaded").service(conn)


async def work(conn, pipe):
    """A role: says when a `hold` has started, and never finishes it."""
    service = rpc.Service()

    async def hold(key):
        pipe.send(key)
        await anyio.sleep(math.inf)

    async def who(_):
        return str(os.getpid())

    service.handle(HOLD)(hold)
    service.handle(HOLD_AGAIN)(hold)
    service.handle(WHO)(who)
    await service(conn)
