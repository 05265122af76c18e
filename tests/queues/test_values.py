"""A value arrives as it was sent, or the sender is told which one cannot."""

import dataclasses
import datetime
import itertools
import mmap
import sys
import typing
from typing import Any

import msgspec
import numpy as np
import pytest
from numpy.typing import NDArray

import aiordma
from aiordma._base.hooks import Hooks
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


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_array_has_the_dtype_and_dimensions_of_its_type(carry):
    matrix = np.ndarray[tuple[int, int], np.dtype[np.float32]]
    for kind, fits, misfit, cause in [
        (NDArray[np.float32], np.ones(2, ">f4"), np.ones(2, "i8"), "of float32, got int64"),
        (NDArray[np.float32], np.ones(99_999, "f4"), np.ones(99_999), "of float32, got float64"),
        (NDArray[np.floating[Any]], np.ones(2, "f2"), np.ones(2, "c8"), "of floating, got"),
        (NDArray[np.int8 | np.longlong], np.ones(2, "q"), np.ones(2, "u1"), "int8 or longlong"),
        (NDArray[np.record], np.rec.array([(1, 2.0)]), np.ones(2), "of record, got float64"),
        (matrix, np.ones((1, 2), "f4"), np.ones(2, "f4"), "of 2 dimensions, got 1"),
    ]:
        assert np.array_equal((await carry({"a": fits}, dict[str, kind]))["a"], fits)
        with pytest.raises(aiordma.MessageError, match=cause):
            await carry({"a": misfit}, dict[str, kind | None])
    for kind in (NDArray, NDArray[Any], np.ndarray[typing.Tuple, Any]):  # noqa: UP006
        assert (await carry(np.ones(1, "u2"), kind)).dtype == "u2"


class Marked(np.ndarray):
    pass


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_array_that_is_more_than_its_values_needs_a_hook(carry, tmp_path):
    (metres := np.ones(2).view(Marked)).unit = "m"
    for array in (np.matrix([[1, 2]]), np.matrix(np.ones((300, 300))), metres):
        with pytest.raises(aiordma.MessageError, match=r"arrive as a plain array.* at `\$\[0\]`"):
            await carry([array], list[np.ndarray])
    assert await carry([metres], Any, enc_hook=lambda array: array.unit) == ["m"]
    on_disk = np.memmap(tmp_path / "file", "u1", "w+", shape=3)
    for array in (on_disk, np.rec.fromarrays([[1], [2.0]]), np.ones(2).view(Marked)):
        assert (await carry(array, np.ndarray, enc_hook=repr)).tolist() == array.tolist()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tensors_that_are_more_than_their_values_need_a_hook(carry):
    torch = pytest.importorskip("torch")
    quantized = type("Quantized", (torch.nn.Parameter,), {"dequantize": print})(torch.ones(2))
    with pytest.raises(aiordma.MessageError, match="Quantized would arrive as a plain tensor"):
        await carry(quantized, torch.Tensor)
    assert await carry(quantized, Any, enc_hook=lambda tensor: "hooked") == "hooked"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_bfloat16_in_the_other_byte_order_is_refused(carry):
    native = np.ones(2, pytest.importorskip("ml_dtypes").bfloat16)
    array = native.byteswap().view(native.dtype.newbyteorder())
    with pytest.raises(aiordma.MessageError, match="byte order") as refusal:
        await carry(array, np.ndarray)
    advised = eval(str(refusal.value).partition("; send ")[2])
    assert (await carry(advised, np.ndarray)).tolist() == [1, 1]


class Blob(msgspec.Struct):
    data: bytes


async def test_a_memoryview_in_a_field_of_bytes_is_checked(carry):
    with pytest.raises(aiordma.MessageError, match=r"truncated - at `\$.data`"):
        await carry(Blob(mapped(bytes(8192), over=memoryview, then="truncate")), Blob)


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
    codec = Codec("q", Any, hooks=Hooks(str))  # without a hook, no line of Python would run
    item = [np.ones(3), 1j, np.ones(5)]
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
