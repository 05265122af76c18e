"""More clients dial at once than a listener has room for."""

import resource
import socket

import anyio
import pytest

import aiordma
from aiordma import Config

from ..support.helpers import ask, background, echo, open_fds
from ..support.processes import in_child

pytestmark = pytest.mark.anyio
PATIENT = {"connect_timeout": 100}


async def _serve_with_few_descriptors(port, transport, spare):
    config = Config(transports=transport, **PATIENT)
    async with aiordma.serve(echo, port=port, config=config) as server:
        limit = open_fds() + spare
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        await server.serve_forever()


async def _crowd(port, count, config, stays):
    """Each client stays until `stays` have got in. Returns the transport that each got."""
    transports, enough = [], anyio.Event()

    async def client():
        async with aiordma.connect("127.0.0.1", port, config=config) as conn:
            assert await ask(conn) == "hi"
            transports.append(conn.transport)
            if len(transports) == stays:
                enough.set()
            await enough.wait()

    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(client)
    return transports


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("transports", "fit"), [("tcp", 24), ("shm,tcp", 10)])
async def test_as_many_get_in_as_fit_and_the_others_as_those_leave(port, transports, fit):
    config = Config(transports=transports, **PATIENT)
    async with background(in_child, "asyncio", _serve_with_few_descriptors, port, transports, 60):
        await (
            await aiordma.connect(f"127.0.0.1:{port}", config=config, wait_for_ready=True)
        ).aclose()
        assert len(await _crowd(port, 80, config, stays=fit)) == 80


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_idlers_cannot_keep_every_descriptor(port):
    config = Config(transports="tcp", **PATIENT)
    async with background(in_child, "asyncio", _serve_with_few_descriptors, port, "tcp", 20):
        await (
            await aiordma.connect(f"127.0.0.1:{port}", config=config, wait_for_ready=True)
        ).aclose()
        idlers = [socket.create_connection(("127.0.0.1", port)) for _ in range(25)]
        try:
            with anyio.fail_after(50):
                assert await _crowd(port, 1, config, stays=1) == ["tcp"]
        finally:
            for idler in idlers:
                idler.close()


async def test_those_sent_away_before_they_could_prove_the_secret_dial_again(monkeypatch):
    monkeypatch.setattr("aiordma._connection.listener._MAX_UNAUTHENTICATED", 8)
    config = Config(transports="tcp", **PATIENT)
    async with aiordma.serve(echo, port=0, config=config) as server:
        assert len(await _crowd(server.port, 24, config, stays=24)) == 24
