"""What the fuzzer feeds. Each takes any bytes, and may fail only in the ways that it promises."""

import asyncio
import io
import os
import random
import struct
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

import aiordma
from aiordma._base.errors import ProtocolError, VersionError
from aiordma._base.raw import Memory, address_of
from aiordma._loop.asyncio import AsyncioDriver
from aiordma._protocol import handshake as records
from aiordma._protocol.frames import HEADER, NUMBER, RANGE, Kind, pack
from aiordma._queues.codec import Codec
from aiordma._session.session import Limits, Session
from aiordma._transports.link import SENT, Link, LinkStatistics
from aiordma._transports.shm import ring as shm
from aiordma._transports.shm.rendezvous import Host
from aiordma._transports.verbs.channel import ChannelEnd
from aiordma._transports.verbs.engine import Engine
from aiordma._transports.verbs.pipe import RING_BYTES, Pipe
from aiordma._transports.verbs.setup import Endpoints

from ..support.card_abi import handle_for

EDGES = [2**n + step for n in (12, 16, 17, 20, 21, 31, 32, 62, 63) for step in (-1, 0, 1)]
EDGES.append(2**64 - 1)


class Choices(io.BytesIO):
    """Turns the fuzzer's bytes into values that are mostly small, or on an edge."""

    def byte(self):
        return int.from_bytes(self.read(1))

    def number(self):
        choice = self.byte()
        if choice == 255:
            return int.from_bytes(self.read(8))
        return choice if choice < 200 else EDGES[choice % len(EDGES)]

    def more(self):
        return self.tell() < len(self.getbuffer())


def handshake(data):
    reader = records.RecordReader()
    expected = records.Hello | records.Attach | records.Proof | records.Terms | records.Ready
    with suppress(ProtocolError, VersionError):
        reader.unread += data
        while (body := reader.next()) is not None:
            records.decode(body, expected | Host | Endpoints | ChannelEnd)


class _Sink(Link):
    max_piece = 4096

    def start(self, sink):
        self.parser = sink.parser

    def try_send(self, *parts):
        return SENT

    def statistics(self):
        return LinkStatistics(wakeups=0)

    def abort(self):
        pass


_CONFIG = aiordma.Config()


async def _victim(data):
    """It has queues open, a grant out and a read under way, and is then sent frames."""
    session = Session(
        AsyncioDriver(), link := _Sink(), _CONFIG, Limits(2000, 1 << 20, 8), "0" * 32, ""
    )
    conn = aiordma.Connection(session, "tcp", {}, ("", 0), ("", 0))
    queues = [conn.queue(str(n), kind) for n, kind in enumerate([bytes, memoryview, Any])]
    memory = memoryview(bytearray(300))
    await conn.expose(memory[:100], "w")
    await conn.expose(memory[100:200], "r")
    for number in range(3):
        link.parser.feed(pack(Kind.OPEN, number + 1, 0, str(number).encode()))
    link.parser.feed(pack(Kind.GRANT, 1, 50, bytes(16), 3))
    remote = aiordma.RemoteBuffer(conn.id, 1, bytes(16), 0, 50)
    reading = asyncio.ensure_future(conn.read(remote, memory[200:250]))
    await asyncio.sleep(0)
    choices = Choices(data)
    try:
        while choices.more() and conn.is_connected:
            kind, flag, id, value = (
                choices.byte(),
                choices.byte() % 4,
                choices.number(),
                choices.number(),
            )
            payload = choices.read(choices.byte())
            length = choices.number() % 2**32 if kind & 64 else len(payload)
            frame = HEADER.pack(kind % 32, flag, length, id, value) + payload + b"\1"
            link.parser.feed(payload if kind & 128 else frame)
            if kind & 32:
                await asyncio.sleep(0)
                for queue in queues:
                    with suppress(aiordma.Error):
                        queue.recv_nowait()
    except ProtocolError:
        pass
    finally:
        conn.abort()
        with suppress(aiordma.Error):
            await reading
        await asyncio.sleep(0)
    assert not any(memory[100:200]) and not any(memory[250:]), "it wrote beyond its rights"


def frames(data):
    loop, escaped = asyncio.new_event_loop(), []
    loop.set_exception_handler(lambda loop, context: escaped.append(context))
    try:
        loop.run_until_complete(_victim(data))
    finally:
        loop.close()
    assert not escaped


def _on_heap(nbytes):
    """Where AddressSanitizer watches the edges."""
    block = bytearray(nbytes)
    return Memory(address_of(block), nbytes, block)


_segment = _on_heap(shm.SEGMENT_BYTES)
_wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK)


class _Card:
    """A queue pair and its completion queue."""

    def __init__(self):
        self.handle, self.work, self.completions = handle_for(self), [], []
        self.post, self.post_recvs, self.clear = self.work.extend, len, None
        self.call_from_thread = id  # as a driver whose loop never runs

    def poll(self, most):
        return self.completions


_rings, _deep_ring, _deep_twin = (_on_heap(2 * RING_BYTES) for _ in range(3))


def ring(data):
    """Scribbles on the shm ring's counters and flags, and lies in the verbs ring's immediates."""

    def failed(error):
        assert isinstance(error, ProtocolError), error
        shared.close()

    choices, view, halves = Choices(data), memoryview(_segment), (0, shm.SEGMENT_BYTES // 2)
    for half in halves:
        view[half : half + 4096] = bytes(4096)
    shared, grants = (
        shm.Ring(_segment, True, _wakeup_fd, _wakeup_fd),
        shm.SharedGrants(_segment, True),
    )
    shared.start(bytes, lambda: None, failed)
    card, pipe, losses = _Card(), Pipe(_Card(), _rings, 0, 127), []
    engine = Engine(card)
    engine.add(pipe, card.handle, 254)
    pipe.open(0, 0, 111, 4096, 0)
    pipe.start(bytes, lambda: None, losses.append)
    if choices.byte() & 1:
        pipe.receive_deep(_deep_ring)
        pipe.send_deep(_deep_twin, 0, 0, 0, len(_deep_twin))
    for _ in range(64):
        action, number = choices.byte(), choices.number()
        if action < 128:
            NUMBER.pack_into(view, halves[action & 1] + 128 * (action // 2 % 5), number)
            shared.woken() if action & 64 else shared.poll()
        elif action < 160:
            shared.try_send(bytes(number % (1 << 22)))
            grants.enter(number, number)
        elif action < 192:
            pipe.try_send(bytes(number % (1 << 17)))
        else:
            card.completions = [(0, 0, (number ^ (action & 7) << 20) % 2**32)]
            engine.poll()
        if not choices.more():
            break
    assert all(isinstance(error, ProtocolError) for error in losses), losses
    for _, _, _, address, length, *_ in card.work:
        starts = (address - memory._address for memory in (_rings, _deep_twin))
        assert not length or any(0 <= start <= len(_rings) - length for start in starts)


_codec = Codec("fuzz", dict[str, np.ndarray] | list[Any])


def arrays(data):
    """The bytes as a whole message, and as an array's header in a sound one."""
    body = msgspec.msgpack.encode([msgspec.msgpack.Ext(126, data)])
    for encoding, payload in [
        (1, data),
        (2, data),
        (2, bytes(128) + body + NUMBER.pack(len(body))),
    ]:
        try:
            message = _codec.decoders[encoding](bytearray(payload))
        except Exception as error:
            assert not isinstance(error, MemoryError), "it tried a large allocation"
            assert str(_codec.explain(error)).isprintable()
            continue
        for item in message.values() if isinstance(message, dict) else message:
            if isinstance(item, np.ndarray):
                assert item.nbytes <= len(payload) and not item.dtype.hasobject
                item.tobytes() if item.itemsize else None


def descriptor(data):
    with suppress(aiordma.AccessError):
        remote = aiordma.RemoteBuffer.parse(data.decode(errors="surrogateescape"))
        assert aiordma.RemoteBuffer.parse(str(remote)) == remote
        assert len(remote[1:]) == max(0, len(remote) - 1)


def _seeds():
    encode, noise = msgspec.msgpack.encode, random.Random(0).randbytes
    greeting = [records.Hello(bytes(32), True, False), records.Terms(["shm"], 1, 1, 1, 64, "")]
    greeting += [records.No("", "secret"), ChannelEnd(1, 1, 1, 1, 32), Endpoints([], 1, False)]
    dtypes = ["<f8", "|S0", "<U0", "|V0", "<M8[s]", [["a", "<i4", [2]], ["b", "|S0"]], []]
    message = _codec.encode({"a": np.arange(3)})
    return {
        handshake: [records.PREAMBLE + records.encode(record) for record in greeting],
        frames: [
            bytes([kind | 32, flag, 1, 8, len(payload)]) + payload
            for kind in Kind
            for flag, payload in enumerate([b"", NUMBER.pack(1), RANGE.pack(0, 8)])
        ],
        ring: [noise(40) for _ in range(8)],
        arrays: [
            b"".join(message.parts),
            b"\xdd" + struct.pack(">I", 2**32 - 1),
            b"\x91" * 5000,
            *(encode(["numpy", dtype, [size], 0]) for dtype in dtypes for size in (2, 2**40)),
        ],
        descriptor: [str(aiordma.RemoteBuffer("a" * 32, 1, bytes(16), 2, 3)).encode()],
    }


SEEDS = _seeds()
