"""Peers in other namespaces."""

import os
import subprocess
import sys

import pytest

import aiordma

from ..support.helpers import MIB, noise
from ..support.programs import ROOT

pytestmark = pytest.mark.anyio


CONTAINER = """
import asyncio, aiordma, sys
from tests.support.helpers import MIB, filled, noise

async def main():
    async with aiordma.connect("127.0.0.1", int(sys.argv[1])) as conn:
        async with conn.expose(filled(noise(100 * MIB)), "r") as grant:
            await conn.queue("q", aiordma.RemoteBuffer).send(grant.remote)
            await conn.wait_closed()

asyncio.run(main())
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_shm_works_across_pid_and_ipc_namespaces_with_a_small_dev_shm():
    contained = "unshare", "-rmpif", "--mount-proc", "--kill-child", "sh", "-c"
    script = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    async with aiordma.listen(port=0) as listener:
        command = [*contained, script, "-", sys.executable, "-c", CONTAINER, str(listener.port)]
        with subprocess.Popen(command, cwd=ROOT) as process:
            async with await listener.accept() as conn:
                remote = await conn.queue("q", aiordma.RemoteBuffer).recv()
                assert (conn.transport, bytes(await conn.read(remote))) == ("shm", noise(100 * MIB))
    assert process.returncode == 0


def test_across_network_namespaces_it_falls_to_tcp_and_notices_a_cut_link():
    """`nox -s hosts` adds loss and delay, which need a kernel with netem."""
    command = ["unshare", "-rn", sys.executable, "-m", "tests.support.two_hosts", "namespaces"]
    variables = os.environ | {"AIORDMA_TRANSPORTS": "shm,tcp", "AIORDMA_TEST_WIRES": "none"}
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=variables)
    assert result.returncode == 0, result.stderr
    assert "tcp: intact" in result.stdout and "the pool recovered" in result.stdout
    assert "another network namespace" in result.stderr
