"""How many lanes a connection settles on, and how much each gets at once, on modelled networks."""

import math
import random
from collections import Counter

import pytest

from aiordma._transports.tcp.link import TcpLink
from aiordma._transports.tcp.pace import Pace
from aiordma._transports.tcp.spreader import Spreader
from aiordma._transports.tcp.width import Width

from ..support import bulk
from ..support.bulk import check, on_loop, proxied, used
from ..support.helpers import KIB, MIB

MOST = 16


def capped(flow, link=math.inf):
    """Gives the bytes a second of that many lanes. With none, the frames' socket is the flow."""
    return lambda count: min(max(count, 1) * flow, link)


def width_on(network):
    frames = Pace()
    frames.at_most = network(0)
    return Width(MOST, frames)


def seconds_at_each_count(width, network, seconds):
    noise, spent = random.Random(0), Counter()
    for _ in range(seconds * 1000):
        spent[width.count] += 0.001
        width.carried(
            max(width.count, 1), network(width.count) * noise.uniform(0.8, 1.2) / 1000, 0.001
        )
    return spent


NETWORKS = {
    "capped flows": (capped(50e6), {16}),
    "a cloud's flows": (capped(625e6, 12.5e9), {16}),
    "a link that four fill": (capped(50e6, 200e6), {4}),
    "a slow link that one fills": (capped(125e6, 125e6), {1, 2}),
    "a fast link that one fills": (capped(4e9, 4e9), {0}),
    "a fast link that needs cores": (capped(3e9, 24e9), {8}),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_it_settles_on_as_few_lanes_as_fill_the_link(name):
    network, expected = NETWORKS[name]
    spent = seconds_at_each_count(width_on(network), network, 10)
    assert sum(spent[count] for count in expected) > 9, spent


def test_capped_flows_get_every_lane_within_a_tenth_of_a_second():
    network = capped(50e6)
    assert seconds_at_each_count(width_on(network), network, 1)[MOST] > 0.9


@pytest.mark.parametrize("before", NETWORKS)
@pytest.mark.parametrize("after", NETWORKS)
def test_it_follows_a_network_that_changes(before, after):
    (old, _), (new, _) = NETWORKS[before], NETWORKS[after]
    width = width_on(old)
    seconds_at_each_count(width, old, 2)
    seconds_at_each_count(width, new, 10)
    spent = seconds_at_each_count(width, new, 5)
    assert sum(new(count) * seconds for count, seconds in spent.items()) > 0.9 * 5 * new(MOST)


@pytest.mark.parametrize("rate", [20e6, 100e6, 625e6])
def test_a_piece_comes_to_take_a_millisecond(rate):
    pace = Pace()
    for _ in range(100):
        if pace.add(pace.piece, waited=pace.piece / rate, elapsed=pace.piece / rate):
            pace.conclude()
    assert pace.piece == pytest.approx(rate / 1000, rel=0.01)


def test_a_sender_with_little_to_say_does_not_make_a_socket_seem_slow():
    pace = Pace()
    first = pace.piece
    while not pace.add(first, waited=0, elapsed=1):
        pass
    pace.conclude()
    assert pace.at_most == math.inf and pace.piece == first


@pytest.mark.anyio
@on_loop("asyncio")
@pytest.mark.parametrize("move", [bulk.write, bulk.read_pages, bulk.send_into])
async def test_a_transfer_changes_between_lanes_and_frames_half_way(monkeypatch, move):
    """Bytes bring each change about. A busy host would leave `Width` too few timings to act on."""

    def change_to(count, spreader):
        if spreader._width.count != count:
            counts.append(count)
            spreader._width.count = count

    def sent_in_frames(link, nbytes):
        sent_bulk(link, nbytes)
        pieces.append(nbytes)
        if sum(pieces) > 64 * KIB:
            change_to(2, link.spreader)

    counts, pieces, sent_bulk = [], [], TcpLink.sent_bulk
    monkeypatch.setattr(Width, "carried", lambda *sample: False)
    async with proxied(greet=lambda route: route.slow(100e6)) as (near, far, proxy):
        await bulk.open_lanes(near, far)
        for route in proxy.routes:
            route.up.passed = route.down.passed = 0
        monkeypatch.setattr(Spreader, "_measure", lambda spreader, *_: change_to(0, spreader))
        monkeypatch.setattr(TcpLink, "sent_bulk", sent_in_frames)
        await check(move, near, far, size=48 * MIB)
        assert counts[:3] == [0, 2, 0]
        assert used(proxy.lanes) and used([proxy.frames])
        assert sum(route.passed for route in proxy.routes) < 49 * MIB
