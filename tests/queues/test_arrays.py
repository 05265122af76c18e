"""Arrays and tensors as messages."""

import subprocess
import sys
from typing import Any

import msgspec
import numpy as np
import pytest

import aiordma
from aiordma._protocol.frames import WITH_ARRAYS
from aiordma._queues.codec import Codec

from ..support.helpers import KIB, LARGE, noise, until

pytestmark = pytest.mark.anyio

DTYPES = ["?", "i1", "u2", ">i4", "<u8", "f2", ">f4", "f8", "g", "c8", ">c16"]
DTYPES += ["S3", "U2", "M8[ns]", ">m8[D]", "i2,>f4"]


class Batch(msgspec.Struct):
    name: str
    layers: list[np.ndarray]
    mask: np.ndarray | None = None
    where: aiordma.RemoteBuffer | None = None


def layouts(cube):
    return [cube, cube[1, 1, 1, ...], cube[:0], cube[:, :0], cube.swapaxes(0, 2), cube[:, ::2, 1:]]


def assert_same(received, sent):
    assert (received.dtype, received.shape) == (sent.dtype, sent.shape)
    assert received.flags.writeable and received.flags.aligned
    assert np.array_equal(received, sent)


async def test_every_dtype_and_layout(pair):
    out, back = (conn.queue("q", np.ndarray) for conn in pair)
    for dtype in DTYPES:
        for array in layouts(np.arange(24).reshape(2, 3, 4).astype(dtype)):
            await out.send(array)
            assert_same(await back.recv(), array)


async def test_arrays_sit_anywhere_in_a_message(pair):
    remote = (await pair[0].expose(b"x", "r")).remote
    large = np.frombuffer(noise(LARGE), "u4")
    for layers in ([np.ones(3, "u1"), large, np.ones((2, 2))], [np.full(3, n) for n in range(700)]):
        for kind in (Batch, Any):
            out, back = (conn.queue(str(kind), kind) for conn in pair)
            await out.send(Batch("b", layers, where=remote))
            batch = await back.recv()
            batch = Batch(**batch) if kind is Any else batch
            assert (batch.name, batch.mask, batch.where) == ("b", None, remote)
            for received, sent in zip(batch.layers, layers, strict=True):
                assert_same(received, sent)


async def test_shapes_that_outgrow_a_frame(pair):
    rows = np.frombuffer(noise(2000 * 600), "u1").reshape(2000, 600)
    out, back = (conn.queue("q", list[np.ndarray]) for conn in pair)
    await out.send(list(rows))
    assert np.array_equal(await back.recv(), rows)


async def test_what_cannot_travel_is_refused(pair):
    out, back = pair[0].queue("q", Any), pair[1].queue("q", Batch)
    for array in (np.array([None]), np.zeros(1, "i4,O"), np.ma.array([1], mask=[True])):
        with pytest.raises(aiordma.MessageError, match=r"pointers|mask"):
            await out.send([np.ones(2), array])
    await out.send({"name": "b", "layers": [1]})
    await out.send(Batch("b", [np.arange(2)]))
    with pytest.raises(aiordma.MessageError, match=r"Expected `ndarray`, got `int`.*layers\[0\]"):
        await back.recv()
    assert_same((await back.recv()).layers[0], np.arange(2))


async def test_the_pool_is_reused_and_gives_memory_back(pair):
    out, back = (conn.queue("q", np.ndarray) for conn in pair)
    size = 1280 * 1024  # more than one frame, on every transport
    for n in range(4):
        await out.send(np.full(size, n, "u1"))
        kept = await back.recv()
    assert size <= pair[1].statistics().pooled_bytes <= 2.25 * size
    await until(lambda: pair[1].statistics().pooled_bytes == 0)
    await until(lambda: pair[1].statistics().pinned_bytes <= 256 * KIB)  # its ring shrinks too
    assert (kept == 3).all()


async def test_tensors(pair):
    torch = pytest.importorskip("torch")
    out, back = (conn.queue("q", dict[str, torch.Tensor]) for conn in pair)
    names = "bool uint8 int64 float16 bfloat16 float32 complex64 float8_e4m3fn float8_e5m2"
    tensors = [
        view
        for name in names.split()
        for view in layouts(torch.arange(24).reshape(2, 3, 4).to(getattr(torch, name)))
    ]
    tensors += [torch.ones(2, requires_grad=True), torch.tensor([1j]).conj(), torch.rand(99_999)]
    for tensor in tensors:
        await out.send({"t": tensor})
        received = (await back.recv())["t"]
        assert (received.dtype, received.shape) == (tensor.dtype, tensor.shape)
        assert received.tolist() == tensor.tolist()
        received.copy_(tensor.detach())
    for unfit in (torch.eye(2).to_sparse(), torch.ones(1, device="meta")):
        with pytest.raises(aiordma.MessageError):
            await out.send({"t": unfit})

    exposed, source = torch.zeros(4, 8, dtype=torch.bfloat16), torch.rand(8).bfloat16()
    async with pair[1].expose(aiordma.register(exposed), "rw") as grant:
        await pair[0].write(grant.remote[16:], source)
        assert torch.equal(await pair[0].read(grant.remote, torch.empty_like(exposed)), exposed)
    assert torch.equal(exposed[1], source)


def joined(codec, item):
    return bytearray(b"".join(codec.encode(item).parts))


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_tensors_of_every_dtype_hold_their_message_until_they_go():
    torch = pytest.importorskip("torch")
    codec, data = Codec("q", Any), torch.arange(96, dtype=torch.uint8).reshape(2, 48)
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    for dtype in (each for each in dtypes if not str(each).startswith("torch.q")):
        message = joined(codec, data.view(dtype))
        received = codec.decode(WITH_ARRAYS, message)
        assert (received.dtype, received.shape) == (dtype, data.view(dtype).shape)
        assert torch.equal(received.view(torch.uint8), data)
        assert received.untyped_storage().nbytes() == 96
        with pytest.raises(BufferError):
            message.clear()
        del received
        message.clear()


def test_an_array_keeps_its_message_from_being_resized():
    codec = Codec("q", np.ndarray)
    received = codec.decode(WITH_ARRAYS, message := joined(codec, np.ones((2, 2))))
    with pytest.raises(BufferError):
        message.clear()
    del received
    message.clear()


def test_a_header_that_came_before_is_checked_again():
    codec = Codec("q", Any)
    message = joined(codec, np.ones(16))
    codec.decode(WITH_ARRAYS, message)
    with pytest.raises(aiordma.MessageError, match="outside its message"):
        codec.decode(WITH_ARRAYS, message[64:])
    with pytest.raises(aiordma.MessageError, match="the type has no such field"):
        Codec("q", aiordma.RemoteBuffer).decode(WITH_ARRAYS, message)

    message = joined(codec, np.zeros(1, "i4,i4"))
    codec.decode(WITH_ARRAYS, message).dtype.names = "x", "y"
    assert codec.decode(WITH_ARRAYS, message).dtype.names == ("f0", "f1")


def test_new_shapes_without_end_take_bounded_memory():
    codec = Codec("q", list[np.ndarray])
    before = sys.getallocatedblocks()
    for size in range(20_000):
        codec.decode(WITH_ARRAYS, joined(codec, [np.ones(1), np.ones((0, size))]))
    assert sys.getallocatedblocks() - before < 20_000


def test_of_many_arrays_only_the_small_ones_are_copied():
    sizes = [4 * KIB + 1, 3, 5] * 200
    item = [np.full(size, number % 256, "u1") for number, size in enumerate(sizes)]
    codec = Codec("q", list[np.ndarray])
    parts = codec.encode(item).parts
    assert len(parts) == 2 * 200 + 1
    assert all(map(np.shares_memory, parts[::2], item[::3]))
    assert all(map(np.array_equal, codec.decode(WITH_ARRAYS, joined(codec, item)), item))


def test_no_array_library_is_imported_until_needed():
    script = "import sys, runpy; runpy.run_path('examples/hello.py', run_name='__main__');"
    script += "print({'numpy', 'torch', 'trio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")
