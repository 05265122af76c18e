"""Large requests that wait for a handler's thread take bounded memory."""

import threading

import anyio
import pytest

from aiordma import rpc
from aiordma._connection.addons import echo, free_queues, max_queues
from aiordma.rpc import _backlog, _wire

from ..support.helpers import KIB, background, until
from ..support.workers import hurry

pytestmark = [pytest.mark.anyio, pytest.mark.transports("tcp")]

SIZE, ROOM = 100 * KIB, 3
HOLD = rpc.Method("hold", bytes, None)


class Worker:
    """Its one thread waits for `go`, and it has room for three requests."""

    def __init__(self):
        self.go, self.service = threading.Event(), rpc.Service()
        self.service.handle(HOLD, threads=1)(lambda _: self.go.wait(20) and None)

    async def serve(self, conn):
        hurry(conn, listener_bytes=4 * ROOM * SIZE)
        await self.service(conn)


def own_queues(conn):
    return max_queues(conn) - free_queues(conn) - 2


async def test_further_requests_stay_unread_and_cancelled_ones_leave_nothing(pair):
    (near, far), worker, client = pair, Worker(), rpc.Client(pair[0])

    async def crowd():
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(client.call, HOLD, bytes(SIZE))

    def unread():
        return sum(each.receiver.flow.unread_bytes for each in far._queues.pairs) // SIZE

    async with background(worker.serve, far):
        for is_cancelled in (True, False):
            worker.go.clear()
            before = far.statistics().bytes_received
            async with background(crowd) as calls:
                await until(lambda at=before + 8 * SIZE: far.statistics().bytes_received > at)
                await until(lambda: unread() <= 8 - ROOM)
                for _ in range(10):
                    await echo(near)
                assert unread() == 8 - ROOM
                if not is_cancelled:
                    worker.go.set()
                    await calls()
            await echo(near)
            worker.go.set()
            await until(lambda: not (client._caller.pending or own_queues(near) or unread()))


async def test_a_client_whose_requests_never_come_holds_up_nobody(make_pair, monkeypatch):
    monkeypatch.setattr(_backlog, "_PATIENCE", 0.05)
    (silent, stuck), (near, far), worker = await make_pair(), await make_pair(), Worker()
    worker.go.set()
    async with background(worker.serve, stuck), background(worker.serve, far):
        for id in range(1, 201):
            await _wire.calls(silent).send(_wire.Call(id, queue=id, method="hold", size=SIZE))
        await until(lambda: own_queues(stuck) >= ROOM)
        for _ in range(10):
            await rpc.Client(near).call(HOLD, bytes(SIZE), timeout=20)
        assert own_queues(stuck) <= ROOM + 1  # its other calls still wait
