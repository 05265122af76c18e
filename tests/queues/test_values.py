"""A value arrives as it was sent, or the sender is told which one cannot."""

import dataclasses
import datetime
import itertools
import mmap
import sys
from typing import Any

import msgspec
import numpy as np
import pytest

import aiordma
from aiordma import rpc
from aiordma._connection import negotiate
from aiordma._protocol import handshake
from aiordma._queues.codec import Codec
from aiordma.streams import byte_stream

from ..support.kinds import mapped

pytestmark = [pytest.mark.anyio, pytest.mark.transports("shm")]


class Timed(msgspec.Struct):
    day: datetime.date
    took: datetime.timedelta


class Chunk(msgspec.Struct, gc=False):
    data: memoryview


@dataclasses.dataclass
class Holder:
    inner: Any


@pytest.fixture(params=["queue", "rpc"])
async def carry(request, pair, configure):
    """Sends an item as the given type, and returns what arrives."""

    async def by_queue(item, kind):
        await pair[0].queue(str(kind), kind).send(item)
        return await pair[1].queue(str(kind), kind).recv()

    async def by_rpc(item, kind):
        method, service, arrived = rpc.Method("m", kind, None), rpc.Service(), []

        @service.handle(method)
        async def keep(item):
            arrived.append(item)

        async with aiordma.serve(service, "127.0.0.1", 0, config=configure()) as server:
            async with aiordma.connect("127.0.0.1", server.port, config=configure()) as conn:
                try:
                    await rpc.Client(conn).call(method, item)
                    return arrived[0]
                except aiordma.MessageError as error:
                    refusal = error  # raised outside, so that the server ends cleanly
        raise refusal

    return by_queue if request.param == "queue" else by_rpc


async def test_numpy_scalars(carry):
    record = np.array([(1, 2.5)], "i4,f4")[0]
    sent = {"n": np.int8(3), "x": np.float32(0.5), "s": np.str_("a"), "r": record}
    assert await carry(sent, dict[str, Any]) == {"n": 3, "x": 0.5, "s": "a", "r": [1, 2.5]}
    times = [np.timedelta64(5, unit) for unit in ("ns", "M", "s")]
    times += [np.datetime64("2020-01-02"), np.datetime64(5, "ns"), np.datetime64("NaT", "s")]
    for time in times:
        with pytest.raises(aiordma.MessageError, match=r"lose its unit.* at `\$\['t'\]`"):
            await carry({"t": time}, dict[str, Any])
    for unfit in (np.zeros(1, "i4,m8[ns]")[0], np.longdouble(1)):
        with pytest.raises(aiordma.MessageError, match=r"lose its unit|no type for"):
            await carry([unfit], Any)


async def test_numpy_times_go_where_the_type_expects_a_time(carry):
    day = np.datetime64("2020-01-02")
    expected = Timed(datetime.date(2020, 1, 2), datetime.timedelta(seconds=5))
    assert await carry(Timed(day, np.timedelta64(5, "s")), Timed) == expected
    assert msgspec.convert(await carry(Timed(day, np.timedelta64(5, "s")), Any), Timed) == expected
    with pytest.raises(aiordma.MessageError, match=r"lose its unit.* at `\$.took`"):
        await carry(Timed(day, np.timedelta64(5, "ns")), Timed)


async def test_memoryview_fields_are_checked(carry):
    assert (await carry(Chunk(memoryview(b"abc")), Chunk)).data == b"abc"
    with pytest.raises(aiordma.MessageError, match=r"not contiguous.* at `\$.data`"):
        await carry(Chunk(memoryview(b"abc")[::2]), Chunk)
    lost = Chunk(mapped(bytes(8192), over=memoryview, then="truncate"))
    for item, kind in ((lost, Chunk), (Holder((0, lost)), Holder)):
        with pytest.raises(aiordma.MessageError, match=r"truncated - at `\$(.inner\[1\])?.data`"):
            await carry(item, kind)


async def test_a_cycle_is_refused(carry):
    cycle = []
    cycle += cycle, cycle
    with pytest.raises(aiordma.MessageError, match=r"recursion|Stack overflow"):
        await carry(cycle, Any)


async def test_a_byte_stream_refuses_memory_that_is_not_there(pair):
    with pytest.raises(ValueError, match="truncated"):
        await byte_stream(pair[0]).send(mapped(bytes(8192), then="truncate"))


async def test_longdouble_is_refused_between_unlike_machines(make_pair, monkeypatch):
    arrays = [np.ones(2, dtype) for dtype in ("g", "G", [("a", [("b", "g", (2,))])])]
    for digits, allowed in (([64, 64], True), ([64, 113], False)):
        monkeypatch.setattr(
            negotiate, "Terms", lambda *given, d=digits: handshake.Terms(*given[:4], d.pop(), "")
        )
        out, back = (conn.queue("q", np.ndarray) for conn in await make_pair())
        for array in arrays:
            if allowed:
                await out.send(array)
                assert np.array_equal(await back.recv(), array)
            else:
                with pytest.raises(aiordma.MessageError, match="another format of longdouble"):
                    await out.send(array)
        await out.send(np.ones(2))
        assert (await back.recv()).tolist() == [1, 1]


def interrupted_at(line, call):
    """Whether the call ran that many lines, and so was interrupted."""
    lines, previous = itertools.count(1), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_an_interrupted_encoding_leaves_nothing_for_the_next():
    codec, item = Codec("q", Any), [np.ones(3), np.ones(5)]
    expected, line = codec.encode(item), 0
    while interrupted_at(line := line + 1, lambda: codec.encode(item)):
        assert codec.encode(1) == b"\x01" and codec.encode(item) == expected
    assert line > 20


@pytest.mark.transports("shm")
async def test_numpys_strings_arrive_as_pythons(pair):
    out, back = (conn.queue("q", Any) for conn in pair)
    for array in (np.array(["cat", "dog"]), np.array([b"cat", b"dog"])):
        await out.send({"names": list(array)})
        assert await back.recv() == {"names": array.tolist()}


@pytest.mark.transports("shm")
async def test_a_view_inside_an_extension_is_checked(pair):
    pages = mmap.mmap(-1, 4096)
    view = memoryview(np.ndarray(4096, "u1", buffer=pages))
    pages.close()
    with pytest.raises(aiordma.MessageError, match="closed"):
        await pair[0].queue("q", Any).send([msgspec.msgpack.Ext(1, view)])
