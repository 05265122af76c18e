"""Two hosts that lose each card in turn: `python -m tests.support.two_cards near|far SELF PEER`.

It changes the network, so it runs only under `tools/guest.py --more-wires`. Unlike in a lone VM,
packets cross a wire, and a card that is down at one end is only silent at the other. `near` leads.
"""

import asyncio
import itertools
import os
import subprocess
import sys
import time
from contextlib import suppress

import aiordma
from aiordma import rpc

from . import two_hosts
from .helpers import until
from .two_hosts import CHANGE, NO_LIMIT, traffic


def change(command):
    subprocess.run(command.split(), check=True)


async def near(_, peer):
    config = aiordma.Config(secret="s", **NO_LIMIT)
    over_tcp = aiordma.Config(secret="s", transports="tcp", **NO_LIMIT)
    async with rpc.Pool([peer], config=over_tcp) as pool:
        await asyncio.wait_for(pool.wait_ready(), 300)
        conn, rounds = await aiordma.connect(peer, config=config), []
        assert len(conn.statistics().paths) == 2

        async def load():
            for seed in itertools.count():
                await traffic(conn, seed)
                rounds.append(seed)

        async def load_advances():
            goal = len(rounds) + 2
            await until(lambda: len(rounds) >= goal or loading.done())
            assert not loading.done(), loading.exception()

        async def set_link(side, device, state):
            command = f"ip link set {device.replace('rxe', 'eth')} {state}"
            await pool.call(CHANGE, command) if side == "far" else change(command)

        loading = asyncio.ensure_future(load())
        await load_advances()
        for count, side in enumerate(["near", "far", "far", "near"], 1):
            device, began = conn.statistics().paths[0].device, time.monotonic()
            await set_link(side, device, "down")
            await until(lambda n=count: conn.statistics().failovers >= n or loading.done())
            took = time.monotonic() - began
            await load_advances()
            assert conn.statistics().failovers == count
            print(
                f"intact with {device} down on the {side} side; moved in {took:.1f} s", flush=True
            )
            await set_link(side, device, "up")
            await load_advances()

    # The whole host falls silent. The move that this starts must not delay the verdict.
    began = time.monotonic()
    for wire in range(3):
        change(f"tc qdisc add dev eth{wire} root netem loss 100%")
    with suppress(aiordma.BrokenError):
        await loading
    print(f"a cut of every wire showed after {(took := time.monotonic() - began):.1f} s")
    assert took <= config.peer_timeout
    conn.abort()


if __name__ == "__main__":
    os.environ["AIORDMA_VERBS_DEVICES"] = "rxe1,rxe2"
    sys.argv.append("eth0")  # `two_hosts.far` looks there for the interface
    asyncio.run({"near": near, "far": two_hosts.far}[sys.argv[1]](*sys.argv[2:4]))
