"""A peer of another protocol version is refused, and each way of dialling says so."""

from functools import partial

import anyio
import pytest

import aiordma
from aiordma import rpc, weights
from aiordma._protocol.handshake import MAGIC, VERSION

from ..support.helpers import background, until
from ..support.programs import cli

pytestmark = pytest.mark.anyio
REFUSAL = f"version {VERSION + 1} and this side version {VERSION}; upgrade both"


@pytest.fixture
def newer(port):
    """A listener of the next version. It refuses connections until `start` is running."""

    async def greet(stream):
        async with stream:
            start.visits += 1
            await stream.receive()
            await stream.send(MAGIC + (VERSION + 1).to_bytes(2, "little"))

    async def start():
        async with await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port) as it:
            start.is_up = True
            await it.serve(greet)

    start.address, start.visits, start.is_up = f"127.0.0.1:{port}", 0, False
    return start


async def test_waiting_for_a_peer_ends_at_one_of_another_version(newer):
    async with background(newer):
        with pytest.raises(aiordma.ConnectError, match=REFUSAL):
            await aiordma.connect(newer.address, wait_for_ready=True)
    assert newer.visits == 1


async def test_a_subscriber_raises_and_does_not_wait(newer):
    async with background(newer), weights.Subscriber(newer.address) as subscriber:
        with anyio.fail_after(60), pytest.raises(aiordma.ConnectError, match=REFUSAL):
            await subscriber.update({"w": bytearray(1)})


async def keep_a_pool(address):
    async with rpc.Pool([address]):
        await anyio.sleep_forever()


@pytest.mark.parametrize("dial", [keep_a_pool, lambda address: rpc.Service().join(address)])
async def test_those_who_keep_dialling_say_so_once_even_after_another_failure(newer, logs, dial):
    warnings = []
    async with background(dial, newer.address):
        await until(lambda: warnings.extend(logs()) or warnings)
        async with background(newer):
            await until(lambda: newer.visits == 3)
    refused, outdated = (warning["why"] for warning in (*warnings, *logs()))
    assert "refused" in refused and REFUSAL in outdated


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_doctor_gives_the_remedy(newer):
    async with background(newer):
        await until(lambda: newer.is_up)
        report = await anyio.to_thread.run_sync(partial(cli, "doctor", newer.address, status=1))
    assert REFUSAL in report.stdout and "install one release on both" in report.stdout
