"""`recv(into=...)`, both when the call is waiting and when the message is."""

import itertools
import signal
from collections import OrderedDict
from typing import Any

import anyio
import msgspec
import numpy as np
import pytest

import aiordma

from ..support import gpus
from ..support.helpers import (
    KIB,
    MIB,
    SLOW,
    background,
    cancellers,
    lend_everything,
    noise,
    round_trip,
    until,
)

pytestmark = pytest.mark.anyio

PLACED = 600 * KIB if SLOW else 5 * MIB  # it arrives straight in `into`, and on shm in one copy
on_one_transport = pytest.mark.transports("shm")


def array(size, seed=0, dtype="u1"):
    return np.frombuffer(bytearray(noise(size, seed)), dtype)


@pytest.fixture(params=["as bytes", "by reference"])
def either_way(request, pair):
    if request.param == "by reference":
        lend_everything(pair[0])
    elif direct := pair[0]._session.link.direct:
        direct.lend = lambda *_: None


def queues(pair, kind=Any):
    return [conn.queue("q", kind) for conn in pair]


async def while_waiting(out, back, item, into):
    async with background(lambda: back.recv(into=into)) as receiving:
        await until(lambda: back.statistics().tasks_waiting_receive or receiving.done())
        await out.send(item)
        if isinstance(outcome := await receiving(), Exception):
            raise outcome
    return outcome


async def once_arrived(out, back, item, into):
    await out.send(item)
    await until(lambda: back.statistics().unread_messages)
    return await back.recv(into=into)


ORDERS = while_waiting, once_arrived


async def test_bytes_fill_the_start_of_any_memory(pair):
    out, back = queues(pair, bytes)
    for size, carry in itertools.product((0, 100, 200 * KIB, PLACED + 1), ORDERS):
        into = bytearray(b"\xee" * (size + 9))
        filled = await carry(out, back, noise(size), into)
        assert (filled, into) == (noise(size), noise(size) + b"\xee" * 9)


async def test_bytes_fill_a_list_end_to_end(pair):
    out, back = queues(pair, memoryview)
    for carry in ORDERS:
        into = [np.zeros(3, "f4"), aiordma.allocate(PLACED // 2), bytearray(PLACED), bytearray(1)]
        filled = await carry(out, back, noise(PLACED), into)
        assert b"".join(filled) == b"".join(map(bytes, into))[:PLACED] == noise(PLACED)


async def test_arrays_land_in_their_places_and_the_rest_is_decoded(pair, either_way):
    out, back = queues(pair)
    for size, carry in itertools.product((64, PLACED), ORDERS):
        sent = {"step": 7, "layers": [array(size, 1), array(1001, 2), array(0)], "b": array(size)}
        into = {"b": np.empty(size, "u1"), "layers": [np.empty_like(a) for a in sent["layers"]]}
        got = await carry(out, back, sent, into)
        assert got["step"] == 7 and got["b"] is into["b"] and got["layers"][1] is into["layers"][1]
        np.testing.assert_equal(got, sent)


async def test_a_waiting_call_needs_no_memory_but_its_own(pair, either_way):
    out, back = queues(pair, np.ndarray)
    into = np.empty(PLACED, "u1")
    for seed in range(3):
        await while_waiting(out, back, array(PLACED, seed), into)
        assert bytes(into) == noise(PLACED, seed)
    assert pair[1].statistics().pooled_bytes == 0


class Batch(msgspec.Struct):
    name: str
    pixels: np.ndarray


@on_one_transport
async def test_a_struct_is_filled_through_its_twin_or_a_dict(pair):
    out, back = queues(pair, Batch)
    pixels = np.empty(PLACED, "u1")
    for seed, into in enumerate((Batch("", pixels), {"pixels": pixels})):
        got = await while_waiting(out, back, Batch("cats", array(PLACED, seed)), into)
        assert (got.name, bytes(pixels)) == ("cats", noise(PLACED, seed)) and got.pixels is pixels


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


@on_one_transport
@pytest.mark.parametrize(
    ("into", "cause"),
    [
        ({"big": ones(MIB), "w": [ones(3, 2)]}, r"\(2, 3\).*\(3, 2\) - at `\$\['w'\]\[0\]`"),
        ({"big": ones(MIB), "w": [ones(2, 3, dtype="i4")]}, "float32, and that of `into` int32"),
        ({"big": ones(MIB)}, r"it has an array at `\$\['w'\]\[0\]`"),
        ({"big": ones(MIB), "w": [ones(2, 3), ones(1)]}, r"`into` has an array at `\$\['w'\]\[1\]"),
        (ones(MIB), r"it has an array at `\$\['big'\]`"),
    ],
)
async def test_a_misfit_names_the_part_and_changes_nothing(pair, into, cause):
    out, back = queues(pair)
    sent, before = {"big": np.zeros(MIB, "f4"), "w": [np.zeros((2, 3), "f4")]}, repr(into)
    for carry in ORDERS:
        with pytest.raises(aiordma.MessageError, match=cause):
            await carry(out, back, sent, into)
        assert repr(into) == before
        np.testing.assert_equal(await back.recv(), sent)


async def test_bytes_that_are_too_long_stay_in_the_queue(pair):
    out, back = queues(pair, bytes)
    for carry in ORDERS:
        with pytest.raises(aiordma.MessageError, match=f"{PLACED} bytes, and `into` {PLACED - 1}"):
            await carry(out, back, noise(PLACED), into := bytearray(PLACED - 1))
        assert into == bytes(PLACED - 1) and await back.recv() == noise(PLACED)


@on_one_transport
@pytest.mark.parametrize(
    ("kind", "into", "error", "cause"),
    [
        (bytes, b"frozen", aiordma.AccessError, "read-only"),
        (Any, {"w": np.frombuffer(b"abcd", "u1")}, aiordma.AccessError, r"read-only.*\['w'\]"),
        (Any, [ones(4, 4).T], aiordma.AccessError, r"contiguous.*\[0\]"),
        (Any, bytearray(4), TypeError, "only a queue of bytes"),
    ],
)
async def test_unusable_memory_is_refused_without_waiting(pair, kind, into, error, cause):
    with pytest.raises(error, match=cause):
        await pair[1].queue("q", kind).recv(into=into)


async def test_a_cancelled_call_leaves_its_memory_alone_and_the_message_whole(
    pair, either_way, loop_name
):
    out, back = queues(pair, np.ndarray)
    size = PLACED if SLOW else 10 * MIB  # on shm, more than is copied between two pauses
    sent, spent = array(size), []
    steps = (2, 5, 20) if SLOW else (0, 1, 2, 3, 4, 5, 6, 8, 12, 20, 50)
    for cancel, iterations in zip(itertools.cycle(cancellers(loop_name)), steps):
        sent[::KIB] = iterations
        spent.append(into := np.zeros(size, "u1"))
        async with background(out.send, sent) as sending:
            got = await cancel(lambda into=into: back.recv(into=into), iterations)
            assert not got or np.array_equal(into, sent)
            into[:] = 0xEE
            assert got or np.array_equal(await back.recv(), sent)
            assert await sending() is None
    await round_trip(*pair)
    assert all(into.min() == into.max() == 0xEE for into in spent)
    assert back.statistics().unread_messages == 0


async def test_an_abandoned_message_leaves_the_call_waiting_for_the_next(
    pair, either_way, loop_name
):
    out, back = queues(pair, bytes)
    into, source = bytearray(PLACED), bytearray(PLACED)
    for iterations in (2, 5) if SLOW else (1, 2, 3, 5, 9):
        source[:] = noise(PLACED)
        async with background(lambda: back.recv(into=into)) as receiving:
            await cancellers(loop_name)[0](lambda: out.send(source), iterations)
            source[:] = bytes(PLACED)
            await out.send(b"next")
            assert (first := await receiving()) in (b"next", noise(PLACED))
        assert first == b"next" or await back.recv() == b"next"


async def test_calls_with_and_without_memory_share_a_queue(pair, either_way):
    out, back = queues(pair, memoryview)
    messages, got = [noise(PLACED, seed) for seed in range(4)], []

    async def receive(into):
        got.append(bytes(await back.recv(into=into)))

    async with anyio.create_task_group() as tasks:
        for into in (bytearray(PLACED), None, bytearray(PLACED), bytearray(PLACED)):
            tasks.start_soon(receive, into)
        await out.send_many(messages)
    assert got == messages


async def sends_when_told(conn, pipe, size):
    pipe.recv()
    await conn.queue("q", bytes).send(noise(size))
    await conn.wait_closed()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_does_not_wait_for_a_stopped_sender(spawn):
    size = 2 * MIB if SLOW else 64 * MIB
    peer = await spawn(sends_when_told, size)
    back, into = peer.conn.queue("q", bytes), np.zeros(size, "u1")
    async with background(lambda: back.recv(into=into)) as receiving:
        peer.tell()
        while not (into[0] or receiving.done()):
            await anyio.lowlevel.checkpoint()
        await peer.stop()
    message = bytes(into) if receiving.done() else None
    into[:] = 0
    peer.signal(signal.SIGCONT)
    assert (message or await back.recv()) == noise(size) and not into.any()


async def test_tied_arrays_travel_once_and_arrive_apart(pair):
    out, back = queues(pair)
    for size in (64, PLACED):
        tied, before = array(size), out.statistics().bytes_sent
        await out.send([tied, tied.view("f4").reshape(2, -1), tied[:8], tied])
        first, second, start, last = await back.recv()
        assert out.statistics().bytes_sent - before < size + 256
        assert bytes(first) == bytes(second) == noise(size) and second.shape == (2, size // 8)
        first[:], second[:] = 1, 2
        assert (bytes(start), bytes(last)) == (noise(8), noise(size))


async def test_ties_on_either_side_or_both(pair):
    out, back = queues(pair)
    for carry in ORDERS:
        tied, one, other = array(PLACED), np.zeros(PLACED, "u1"), np.zeros(PLACED, "u1")
        await carry(out, back, [tied, tied], [one, other])
        assert bytes(one) == bytes(other) == noise(PLACED)
        for twin in (tied, tied.copy()):
            await carry(out, back, [tied, twin], [one := np.zeros(PLACED, "u1"), one])
            assert bytes(one) == noise(PLACED)
        with pytest.raises(aiordma.MessageError, match="share memory in `into`, and differ"):
            await carry(out, back, [tied, array(PLACED, 1)], [one, one])
        assert bytes((await back.recv())[1]) == noise(PLACED, 1)


@on_one_transport
async def test_ties_do_not_get_round_max_message(make_pair):
    out, _ = queues(await make_pair(max_message=MIB))
    with pytest.raises(aiordma.MessageError, match=r"tied arrays.*max_message"):
        await out.send([array(MIB // 2)] * 3)


async def test_a_models_tensors_are_filled_in_place(pair):
    torch = pytest.importorskip("torch")

    def model():
        embed, head = torch.nn.Embedding(PLACED // 128, 64), torch.nn.Linear(64, PLACED // 128)
        head.weight = embed.weight
        return torch.nn.Sequential(embed, torch.nn.BatchNorm1d(64), head).bfloat16()

    out, back = queues(pair, dict[str, torch.Tensor])
    for carry in ORDERS:
        trained, replica = model(), model()
        await carry(out, back, trained.state_dict(), replica.state_dict())
        torch.testing.assert_close(replica.state_dict(), trained.state_dict(), rtol=0, atol=0)
    await while_waiting(out, back, {"w": torch.ones(3)}, OrderedDict(w=(into := np.zeros(3, "f4"))))
    assert into.tolist() == [1, 1, 1]


@pytest.mark.parametrize("path", ["dma-buf", "staged", pytest.param(None, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_gpu_tensors_are_filled_after_their_kernels(monkeypatch, make_pair, path):
    torch = pytest.importorskip("torch")
    gpu = gpus.StandIn(monkeypatch, path) if path else gpus.Real()
    out, back = queues(await make_pair())
    for size, carry in itertools.product((64, PLACED), ORDERS):
        sent = {"w": torch.from_numpy(array(size)), "b": torch.arange(3)}
        into = {"w": gpu.tensor(torch.ones(size, dtype=torch.uint8)), "b": torch.zeros(3).long()}
        assert (await carry(out, back, sent, into))["w"] is into["w"]
        assert torch.equal(gpu.values(into["w"]), sent["w"]) and into["b"].tolist() == [0, 1, 2]


@on_one_transport
async def test_tensors_are_left_alone_if_one_is_freed_while_the_call_waits(pair):
    torch = pytest.importorskip("torch")
    out, back = queues(pair)
    into = [torch.zeros(8), torch.zeros(8)]
    async with background(lambda: back.recv(into=into)) as receiving:
        await until(lambda: back.statistics().tasks_waiting_receive)
        into[1].untyped_storage().resize_(0)
        await out.send([torch.ones(8), torch.ones(8)])
        error = await receiving()
    assert isinstance(error, aiordma.AccessError) and "freed" in str(error)
    assert not into[0].any()
    assert all(tensor.all() for tensor in await back.recv())
