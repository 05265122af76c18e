"""What is left of a `recv(into=...)` that ends, and what its caller is told about its memory."""

import asyncio
import gc
from contextlib import suppress
from functools import partial

import anyio
import pytest

import aiordma
from aiordma._connection import addons
from aiordma._protocol.frames import RAW, Kind, pack

from ..support.helpers import KIB, MIB, SLOW, background, cancellers, noise, round_trip, until

pytestmark = pytest.mark.anyio

PIECE = 16 * KIB
SIZE = 16 * PIECE


class ByHand:
    """Sends a large message a frame at a time, to a call with a timeout that is far too short."""

    def __init__(self, pair):
        self.out, self.back = (conn.queue("q", bytes) for conn in pair)
        self.into, self._sent = bytearray(SIZE), 0

    def begin(self):
        self.call = asyncio.ensure_future(addons.recv_into(self.back, self.into, None, 0.001))
        self.out._outflow.charge(1, SIZE)
        self.post(Kind.BEGIN, SIZE, b"", RAW)

    def post(self, kind, *rest):
        self.out._session.outbox.post(pack(kind, self.out._outflow.id, *rest))

    async def send_pieces(self, count, pause=0.0):
        for _ in range(count):
            self.post(Kind.PIECE, self._sent, noise(SIZE)[self._sent :][:PIECE])
            self._sent += PIECE
            await anyio.sleep(pause)

    def abandon(self):
        self.out._outflow.charge(-1, -SIZE)
        self.post(Kind.ABANDON)


@pytest.fixture
async def message(make_pair):
    pair = await make_pair(peer_timeout=0.4)
    message = ByHand(pair)
    await round_trip(*pair)
    await anyio.wait_all_tasks_blocked()
    return message


def as_in_sync(test):
    return pytest.mark.parametrize("anyio_backend", ["asyncio"])(
        pytest.mark.transports("tcp")(test)
    )


@as_in_sync
async def test_a_message_that_keeps_coming_outlasts_both_timeouts(message):
    message.begin()
    await message.send_pieces(16, pause=0.05)
    message.post(Kind.COMMIT)
    assert await message.call == message.into == noise(SIZE)


@as_in_sync
async def test_a_stall_ends_the_call_and_says_that_the_memory_is_partly_new(message):
    message.begin()
    await message.send_pieces(3)
    with pytest.raises(TimeoutError, match=r"stalled.*partly new"):
        await message.call
    message.into[:] = bytes(SIZE)
    await message.send_pieces(13)
    message.post(Kind.COMMIT)
    assert await message.back.recv() == noise(SIZE) and message.into == bytes(SIZE)


@as_in_sync
@pytest.mark.parametrize("then", ["another", "nothing", "the end"])
async def test_a_message_that_is_given_up_half_way_is_never_left_unmentioned(message, then):
    message.begin()
    await message.send_pieces(3, pause=0.01)
    message.abandon()
    if then == "another":
        await anyio.sleep(0.02)
        await message.out.send(noise(SIZE, 1))
        assert await message.call == noise(SIZE, 1)
        return
    if then == "the end":
        await message.out.send_eof()
    error = TimeoutError if then == "nothing" else aiordma.MessageError
    with pytest.raises(error, match="has part of a message that the peer gave up"):
        await message.call


@as_in_sync
async def test_one_that_is_given_up_before_its_first_byte_leaves_a_plain_timeout(message):
    message.begin()
    await anyio.sleep(0.01)
    message.abandon()
    with pytest.raises(TimeoutError, match=r"^no message came"):
        await message.call


@pytest.mark.transports("shm")
async def test_a_cancellation_does_not_cut_short_the_copy_of_a_whole_message(pair, loop_name):
    out, back = (conn.queue("q", bytes) for conn in pair)
    message = noise(24 * MIB)  # several pauses' worth
    for cancel in cancellers(loop_name)[:2]:
        await out.send(message)
        await until(lambda: back.statistics().unread_messages)
        back._session.time_slice.restart()
        got = await cancel(partial(back.recv, into=(into := bytearray(len(message)))), 2)
        is_whole = into == message
        assert is_whole and (got or await back.recv() == message)


async def test_the_memory_is_free_when_the_call_ends(pair):
    """With no help from the garbage collector."""
    gc.disable()
    try:
        for ending in ("filled", "cancelled", "abandoned", "closed"):
            await end_a_call(*(conn.queue(ending, bytes) for conn in pair), ending)
    finally:
        gc.enable()


async def test_a_bytearray_can_be_resized_once_a_call_was_cancelled_half_way(pair):
    async def receive():
        await back.recv(into=into)

    out, back = (conn.queue("q", bytes) for conn in pair)
    into = bytearray(600 * KIB if SLOW else 20 * MIB)
    gc.disable()
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(receive)
            await until(lambda: back.statistics().tasks_waiting_receive)
            tasks.start_soon(out.send, bytes(len(into)))
            while back.statistics().tasks_waiting_receive and not back._inflow.is_held:
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()
        into.clear()
    finally:
        gc.enable()


async def end_a_call(out, back, ending):
    size, scope = 600 * KIB if SLOW else 2 * MIB + 1, anyio.CancelScope()

    async def receive():
        with aiordma.allocate(size) as buffer, scope, suppress(aiordma.ClosedError):
            await back.recv(into=buffer)

    async with background(receive) as receiving:
        await until(lambda: back.statistics().tasks_waiting_receive)
        async with background(out.send, noise(size)):
            while not (back._inflow.is_held or receiving.done()):
                await anyio.lowlevel.checkpoint()
            if ending == "cancelled":
                scope.cancel()
            elif ending == "closed":
                await back.aclose()
            if ending != "abandoned":
                await receiving()
        with suppress(aiordma.BrokenError):
            await out.send(b"next")
        assert await receiving() is None
