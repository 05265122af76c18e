"""The parsers, and peers that break the rules."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiordma
from aiordma._base.errors import ProtocolError
from aiordma._base.guard import Guard
from aiordma._base.time_slice import TimeSlice
from aiordma._memory import borrow
from aiordma._memory.spans import Spans
from aiordma._protocol import handshake, prefaces
from aiordma._protocol.credit import Balance
from aiordma._protocol.frames import NUMBER, RANGE, VOID, WITH_ARRAYS, Kind, pack
from aiordma._protocol.framing import Parser
from aiordma._protocol.inflow import Inflow
from aiordma._remote_memory.write_frames import scattered_views

from ..support.helpers import MIB, noise, round_trip

NO_LOOP = SimpleNamespace(identity=None, is_trio=False, running_loop=lambda: None)


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 8]), st.binary(max_size=40), st.booleans())),
    st.integers(1, 100),
)
def test_frames_parse_however_they_are_cut(frames, step):
    nobody, seen = SimpleNamespace(parked=(), wake=None), []
    flow = Inflow(Guard(NO_LOOP), TimeSlice(None), None, MIB, MIB, nobody, None, Balance())
    flow.open(
        1, SimpleNamespace(usual_encoding=0, decoders=(bytes,), explain=None, wants_views=False)
    )

    def locate(id, value, length):
        seen.append(bytearray(length))
        return memoryview(seen[-1])

    parser = Parser({1: flow}, {1: locate}, {8: lambda frame: seen.append(frame.payload)})
    frames = [(kind, payload, counts or kind == Kind.PIECE) for kind, payload, counts in frames]
    data = b"".join(
        pack(kind, 1, 0, payload) if counts else pack(kind, 1, 0, payload)[:-1] + VOID
        for kind, payload, counts in frames
    )
    for start in range(0, len(data), step):
        parser.feed(data[start : start + step])
    messages = [flow.take(False) for _ in range(flow.unread)]
    assert messages == [payload for kind, payload, counts in frames if counts and not kind]
    assert seen == [payload for kind, payload, counts in frames if counts and kind]


def test_the_bytes_of_a_frame_and_of_a_greeting():
    assert pack(Kind.CREDIT, 2, 3, b"!", 4).hex() == (
        "080401000000" + "0200000000000000" + "0300000000000000" + "21" + "01"
    )
    data = b"aiordma\n\x06\x00" + b"\x0c\0\0\0" + b"\x81\xa4type\xa5ready"
    assert handshake.PREAMBLE + handshake.encode(handshake.Ready()) == data
    reader, bodies = handshake.RecordReader(), []
    for byte in data + b"more":
        if not bodies:
            reader.unread.append(byte)
            bodies += filter(None, [reader.next()])
    assert handshake.decode(bodies[0], handshake.Ready) == handshake.Ready()


@given(st.integers(0, 70), st.integers(0, 70), st.integers(0, 40_000), st.integers(1, 50_000))
def test_a_large_copy_is_exact_at_any_alignment(here, there, extra, step):
    size = 4 * MIB + extra
    source, destination, spans = noise(size + 70), bytearray(size + 140), Spans()
    local, remote = (borrow(memory, False).layout for memory in (source, destination))
    spans.add(here, there, size)
    while spans.remaining:
        spans.copy(local, remote, True, step * 7)
    assert destination == bytes(there) + source[here : here + size] + bytes(140 - there)


def test_a_preface_is_bounded_while_it_is_collected_and_by_its_frame(monkeypatch):
    monkeypatch.setattr(prefaces, "MAX_KEY_BYTES", 10)
    collected, six_bytes = prefaces.Prefaces(), SimpleNamespace(payload=bytes(6))
    collected.add(six_bytes)
    with pytest.raises(ProtocolError, match="longer preface"):
        collected.take(5)
    with pytest.raises(ProtocolError, match="longer preface"):
        collected.add(six_bytes)


@pytest.mark.parametrize(
    ("ranges", "nbytes", "cause"),
    [
        ([(0, 1)] * 257, 257, "more ranges than it may"),
        ([(9, 0)], 0, "beyond its grant"),
        ([(0, 2), (6, 3)], 5, "beyond its grant"),
        ([(1, 2**64 - 1)], 4, "beyond its grant"),
        ([(0, 4)], 3, "beyond its grant"),
        ([(0, 4)], 5, "past the end"),
    ],
)
def test_a_scattered_write_stays_within_its_grant_and_its_frame(ranges, nbytes, cause):
    table = b"".join(RANGE.pack(*each) for each in ranges)
    with pytest.raises(ProtocolError, match=cause):
        scattered_views(borrow(bytearray(8), True), table, nbytes)


LIES = {
    "unknown kind": pack(99),
    "has not opened": pack(Kind.MESSAGE, 99),
    "max_message": pack(Kind.BEGIN, 1, 2**63),
    "more than its credit": pack(Kind.MESSAGE, 1) * 70,
    "more credit than was spent": pack(Kind.CREDIT, 1, 10**9, NUMBER.pack(9)),
    "malformed CREDIT": pack(Kind.CREDIT, 1),
    "bytes missing": pack(Kind.BEGIN, 1, 10) + pack(Kind.COMMIT, 1),
    "past the end": pack(Kind.BEGIN, 1, 2) + pack(Kind.PIECE, 1, 0, b"abc"),
    "out of order": pack(Kind.BEGIN, 1, 9) + pack(Kind.PIECE, 1, 1, b"a"),
    "beyond its grant": pack(Kind.READ, 1, 1, RANGE.pack(1, 4)),
    "reached beyond": pack(Kind.WRITE_DATA, 1, 0, b"x"),
    "malformed secret": pack(Kind.GRANT, 1, 4, b"short"),
    "did not end": pack(Kind.SYNC)[:-1] + b"\x07",
    "control frame of 32769 bytes": pack(Kind.SYNC, payload=bytes(32769)),
    "in the middle of a message": pack(Kind.BEGIN, 1, 9) + pack(Kind.EOF, 1),
    "unknown encoding": pack(Kind.MESSAGE, 1, flag=9),
    "never said": pack(Kind.FAREWELL),
}


@pytest.mark.anyio
@pytest.mark.transports("shm", "tcp", "strict")
@pytest.mark.parametrize("cause", LIES)
async def test_a_peer_that_lies_loses_its_connection(make_pair, cause):
    liar, victim = await make_pair(queue_bytes=8192)
    liar.queue("q", bytes)
    await victim.expose(b"four", "r")
    liar._session.outbox.post(LIES[cause])
    await victim.wait_closed()
    with pytest.raises(aiordma.BrokenError, match=cause):
        await victim.queue("q", bytes).send(b"")


@pytest.mark.anyio
@pytest.mark.transports("shm")
@pytest.mark.parametrize(
    "header",
    [
        ["|O", [1], 0],
        [[["a", "|O"]], [1], 0],
        ["<f8", [9], 0],
        ["<f8", [2**62] * 2, 0],
        ["|u1", [1], 64],
    ],
)
async def test_a_false_array_header_is_one_bad_message(pair, header):
    liar, victim = pair
    liar.queue("q", np.ndarray)
    extension = msgspec.msgpack.Ext(126, msgspec.msgpack.encode(["numpy", *header]))
    body = msgspec.msgpack.encode(extension)
    payload = bytes(64) + body + NUMBER.pack(len(body))
    liar._session.outbox.post(pack(Kind.MESSAGE, 1, 0, payload, WITH_ARRAYS))
    with pytest.raises(aiordma.MessageError):
        await victim.queue("q", np.ndarray).recv()
    await round_trip(liar, victim)


@pytest.mark.anyio
@pytest.mark.transports("shm")
async def test_a_peers_words_cannot_drive_a_terminal(pair):
    await pair[0].queue("\x1b[2J\nforged", int).aclose()
    with pytest.raises(aiordma.EndOfQueue) as raised:
        await pair[1].queue("\x1b[2J\nforged", int).recv()
    assert str(raised.value).isprintable()
