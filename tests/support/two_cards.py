"""Two hosts that lose their cards: `python -m tests.support.two_cards near|far SELF PEER`.

It changes the network, so it runs only under `tools/guest.py --second`. It makes cards on eth1
and eth2, and has the handshake socket on eth0. Unlike in a lone VM, packets cross a wire, so a card
can fail at one end only. `near` leads.
"""

import asyncio
import subprocess
import sys
import time
from contextlib import suppress

import anyio
import structlog  # noqa: F401  (now, since it takes seconds here, and not at the first fault)

import aiordma
from aiordma._rdma import sysfs

from .helpers import until
from .load import under_load

CARDS = "wire1", "wire2"
INTERFACES = {"rxe0": "eth0", "wire1": "eth1", "wire2": "eth2"}
PORT = 7473
SHORT_PEER_TIMEOUT = 5
COMMANDS = {
    "down": "ip link set {} down",
    "up": "ip link set {} up",
    # It still receives, so what the peer must send again has in fact arrived.
    "mute": "tc qdisc add dev {} root netem loss 100%",
    "unmute": "tc qdisc del dev {} root",
}


def config(**settings):
    verbs = aiordma.VerbsConfig(devices=CARDS)
    settings |= {"connect_timeout": 60, "close_timeout": 60}
    return aiordma.Config(secret="s", transports="verbs", verbs=verbs, **settings)


async def change(how, *cards):
    def has_changed():
        return all((sysfs.ports(card)[0].state == "ACTIVE") == (how != "down") for card in cards)

    for card in cards:
        subprocess.run(COMMANDS[how].format(INTERFACES[card]).split(), check=True)
    await until(has_changed)


async def plug_in(host):
    """Their addresses are from a range that is reserved for benchmarks."""
    for number, card in enumerate(CARDS, 1):
        for command in (
            f"ip addr add 198.18.{number}.{host.rpartition('.')[2]}/24 dev {INTERFACES[card]}",
            f"rdma link add {card} type rxe netdev {INTERFACES[card]}",
        ):
            subprocess.run(command.split(), check=True)
    await change("up", *CARDS)


async def far(host, _):
    await plug_in(host)
    async with aiordma.listen(host, PORT, config=config()) as listener:
        async with await listener.accept() as conn:
            async with under_load(conn):
                async for order in (orders := conn.queue("orders", tuple[str, str])):
                    await change(*order)
                    await orders.send(order)
            await conn.queue("ready", bool).send(True)
            await conn.wait_closed()

        conn = await listener.accept()
        await conn.queue("ready", bool).send(True)
        await conn.wait_closed()

        conn = await listener.accept()
        await change("mute", "rxe0")
        await conn.queue("ready", bool).send(True)
        await conn.wait_closed()
        await change("unmute", "rxe0")


async def connect(peer, **settings):
    while True:
        with suppress(aiordma.ConnectError):  # the far side may still be starting
            conn = await aiordma.connect(peer, PORT, config=config(**settings))
            assert len(conn.statistics().paths) == 2, conn.statistics().paths_declined
            return conn
        await anyio.sleep(0.5)


async def why_it_breaks(conn):
    try:
        await conn.queue("last", str).send("a dead path shows only when it is used")
        await conn.queue("last", str).recv()
    except aiordma.BrokenError as error:
        return str(error)


async def lose_each_card_in_turn(peer):
    conn = await connect(peer)
    orders = conn.queue("orders", tuple[str, str])

    async def change_far(how, card):
        await orders.send((how, card))
        await orders.recv()

    async with under_load(conn) as advances:
        for fault, remedy in (("down", "up"), ("mute", "unmute")):
            for side, apply in (("near", change), ("far", change_far)):
                before, began = conn.statistics(), time.monotonic()
                await apply(fault, card := before.paths[0].device)
                await advances()
                after, took = conn.statistics(), time.monotonic() - began
                assert after.failovers > before.failovers and after.paths[0].device != card
                print(f"intact with the {side} side's {card} {fault}, in {took:.1f} s", flush=True)
                await apply(remedy, card)
        await orders.send_eof()
    await conn.queue("ready", bool).recv()
    await conn.aclose()


async def lose_both_cards(peer):
    conn = await connect(peer)
    await conn.queue("ready", bool).recv()
    await change("down", *CARDS)
    print(f"with both cards down, {(error := await why_it_breaks(conn))}", flush=True)
    assert "other path" in error
    await change("up", *CARDS)


async def lose_the_host(peer):
    """The move that the cards' failure starts must not delay the verdict."""
    conn = await connect(peer, peer_timeout=SHORT_PEER_TIMEOUT)
    await conn.queue("ready", bool).recv()  # by now the handshake socket is silent
    began = time.monotonic()
    await change("mute", *CARDS)
    error, took = await why_it_breaks(conn), time.monotonic() - began
    print(f"after {took:.1f} s, {error}", flush=True)
    assert "peer_timeout" in error and took <= SHORT_PEER_TIMEOUT
    await change("unmute", *CARDS)


async def near(host, peer):
    await plug_in(host)
    for scenario in (lose_each_card_in_turn, lose_both_cards, lose_the_host):
        with anyio.fail_after(300):
            await scenario(peer)


if __name__ == "__main__":
    asyncio.run({"near": near, "far": far}[sys.argv[1]](*sys.argv[2:]))
