"""Two hosts and a bad wire: `python -m tests.support.two_hosts near|far SELF PEER INTERFACE`.

It changes that interface, so it runs only in test VMs or namespaces made for it. `near` leads.
"""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np

import aiordma
from aiordma import rpc

from .helpers import KIB, filled, noise

EXTENT = os.environ.get("AIORDMA_TEST_WIRES", "short")
SHORT = ["loss 1%", "loss 5%", "delay 10ms reorder 5%"]
WORSE = ["delay 50ms", "loss 5% delay 5ms reorder 5% duplicate 1%", "delay 10ms 5ms reorder 25%"]
WIRES = {"none": [], "short": SHORT, "long": SHORT + WORSE}[EXTENT]
LONG = EXTENT == "long"
PEER_TIMEOUT = 5
NO_LIMIT = {"connect_timeout": 60, "close_timeout": 60}

CHANGE = rpc.Method("change", str, None)
ECHO = rpc.Method("echo", np.ndarray, np.ndarray)
OFFER = rpc.Method("offer", int, aiordma.RemoteBuffer)
BROKE = rpc.Method("broke", None, list[float])


def change(command):
    subprocess.run(command.replace("IF", sys.argv[4]).split(), check=True)


async def far(host, _):
    service, broke = rpc.Service(), []

    @service.handle(CHANGE)
    async def change_here(command):
        change(command)

    @service.handle(ECHO)
    async def echo(array):
        return array

    @service.handle(OFFER)
    async def offer(size):
        return (await rpc.context().connection.expose(aiordma.allocate(size), "rw")).remote

    @service.handle(BROKE)
    async def when_it_broke(_):
        return broke

    async def attend(conn):
        answering, queue, heard = asyncio.ensure_future(service(conn)), conn.queue("q", bytes), None
        try:
            async for message in queue:
                heard = time.monotonic()
                await queue.send(message)
        except aiordma.BrokenError:
            broke.extend([time.monotonic() - heard] if heard else [])
        await answering

    async def serve(port, **settings):
        config = aiordma.Config(secret="s", **NO_LIMIT, **settings)
        await (await aiordma.serve(attend, host, port, config=config)).serve_forever()

    await asyncio.gather(serve(7471), serve(7472, peer_timeout=PEER_TIMEOUT))


async def traffic(conn, seed):
    queue, client = conn.queue("q", bytes), rpc.Client(conn)
    sizes = [0, 1, 1000, 5000, 40 * KIB, *[100] * 30, 300 * KIB]

    async def send():
        for number, size in enumerate(sizes):
            await queue.send(noise(size, seed + number))

    async def receive():
        for number, size in enumerate(sizes):
            assert await queue.recv() == noise(size, seed + number)

    async def transfer():
        data = noise(256 * KIB, seed)
        remote = await client.call(OFFER, len(data))
        await conn.write(remote, filled(data))
        assert await conn.read(remote) == data
        await conn.write_pages(remote, data, [(0, 3), (3, 0)], 4 * KIB)
        assert await conn.read(remote[: 4 * KIB]) == data[12 * KIB : 16 * KIB]

    async def call(size):
        array = np.frombuffer(noise(size, seed), "u1")
        assert np.array_equal(await client.call(ECHO, array), array)

    await asyncio.gather(send(), receive(), transfer(), *map(call, [10] * 5 + [100 * KIB]))


async def near(_, peer):
    config = aiordma.Config(secret="s", **NO_LIMIT)
    async with rpc.Pool([peer], config=config) as pool:
        await asyncio.wait_for(pool.wait_ready(), 300)

        async def on_both(command):
            await pool.call(CHANGE, command)
            change(command)

        for here, there in [(1500, 4200), *([(4200, 1500), (4200, 4200)] if LONG else [])]:
            await pool.call(CHANGE, f"ip link set IF mtu {there}")
            change(f"ip link set IF mtu {here}")
            async with aiordma.connect(peer, config=config) as conn:
                await traffic(conn, 0)
                mtus = [path.mtu for path in conn.statistics().paths]
                assert mtus in ([], [1024 if 1500 in (here, there) else 4096])
                print(f"{conn.transport}: intact with MTUs {here} and {there}", flush=True)
        await on_both("ip link set IF mtu 1500")
        for wire in WIRES:
            async with aiordma.connect(peer, config=config) as conn:
                await on_both(f"tc qdisc add dev IF root netem {wire}")
                began = time.monotonic()
                for seed in range(5 if LONG and wire in SHORT else 1):
                    await traffic(conn, seed)
                await on_both("tc qdisc del dev IF root")
                print(f"intact with {wire}, in {time.monotonic() - began:.1f} s", flush=True)
    await cut(peer)


async def cut(peer):
    config = aiordma.Config(secret="s", peer_timeout=PEER_TIMEOUT, **NO_LIMIT)
    async with rpc.Pool([f"{peer}:7472"], config=config) as pool:
        await pool.wait_ready()
        queue = (await aiordma.connect(peer, 7472, config=config)).queue("q", bytes)
        await queue.send(b"")
        await queue.recv()
        began = time.monotonic()
        change("ip link set IF down")
        with suppress(aiordma.BrokenError):
            await queue.recv()
        here = time.monotonic() - began
        while pool.workers[0].state != "down":
            await asyncio.sleep(0.05)
        await asyncio.sleep(began + PEER_TIMEOUT + 1 - time.monotonic())  # the far side's time too
        change("ip link set IF up")
        await pool.wait_ready()
        (there,) = await pool.call(BROKE, None)
        print(f"a cut showed after {here:.1f} s and {there:.1f} s, and the pool recovered")
        assert max(here, there) <= PEER_TIMEOUT


def in_namespaces():
    """Under `unshare -rn`: this is one host, and a child in a further namespace the other."""
    module = [sys.executable, "-m", __spec__.name]
    script = 'echo; read go; ip addr add 192.0.2.102/24 dev far; ip link set far up; exec "$@"'
    arguments = ["far", "192.0.2.102", "192.0.2.101", "far"]
    command = ["unshare", "-n", "sh", "-c", script, "-", *module, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            sys.argv[1:] = "near", "192.0.2.101", "192.0.2.102", "near"
            change(f"ip link add name near type veth peer name far netns {child.pid}")
            change("ip addr add 192.0.2.101/24 dev near")
            change("ip link set near up")
            child.stdin.close()
            asyncio.run(near(*sys.argv[2:4]))
        finally:
            child.kill()


if __name__ == "__main__":
    if sys.argv[1:] == ["namespaces"]:
        in_namespaces()
    else:
        asyncio.run({"near": near, "far": far}[sys.argv[1]](*sys.argv[2:4]))
