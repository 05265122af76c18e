"""Memory that is offered through DLPack: who may write to it, and when it is given back."""

import importlib.util
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import aiordma
from aiordma._memory.gpu import GpuMemory, using_stream
from aiordma._memory.views import flat_view, start_of

from ..support import gpus
from ..support.helpers import noise
from ..support.kinds import owned
from ..support.processes import in_child
from ..support.producers import COPIED, CUDA, PAGE_LOCKED, READ_ONLY, ROCM, Producer, int64s

pytestmark = pytest.mark.anyio

DATA = noise(64)
each_version = pytest.mark.parametrize("version", [(1, 1), None], ids=["versioned", "legacy"])


def only_dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


@pytest.fixture
def gpu(monkeypatch):
    pytest.importorskip("torch")
    return gpus.StandIn(monkeypatch, "staged")


@each_version
def test_memory_is_given_back_once_after_its_last_view(version):
    producer = Producer(owned(DATA), version=version)
    part = flat_view(producer)[8:]
    buffer = aiordma.register(part)
    del part
    assert (bytes(buffer), producer.deleted) == (DATA[8:], 0)
    assert "stream" not in producer.requests[0]
    buffer.close()
    assert producer.deleted == 1


def test_a_real_producers_array_lives_as_long_as_the_view():
    array = owned(DATA, "f4").reshape(2, 1, -1)
    view, alive = flat_view(only_dlpack(array)), weakref.ref(array)
    assert start_of(view) == array.ctypes.data
    del array
    assert view == DATA and alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"strides": None}, DATA),
        ({"device": (PAGE_LOCKED, 1)}, DATA),
        ({"offset": 8, "shape": int64s(56)}, DATA[8:]),
        ({"ndim": 0, "shape": None, "strides": None, "bits": 32}, DATA[:4]),
        ({"ndim": 3, "shape": int64s(1, 64, 1), "strides": int64s(7, 1, 0)}, DATA),
        ({"bits": 4, "lanes": 2}, DATA),
        ({"data": None, "ndim": 2, "shape": int64s(0, 4), "strides": int64s(9, 9)}, b""),
    ],
    ids=["no strides", "page-locked", "offset", "scalar", "axes of one", "lanes", "empty"],
)
def test_each_contiguous_layout_is_understood(settings, expected):
    assert flat_view(Producer(owned(DATA), **settings), write=True) == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"strides": int64s(-1)}, "not contiguous; receive into contiguous"),
        ({"flags": READ_ONLY}, "is read-only; receive into writable"),
        ({"flags": COPIED}, "only a copy"),
        ({"version": None}, "before 1.0 cannot say"),
        ({"version": (2, 0)}, "DLPack 2.0"),
        ({"device": (ROCM, 0)}, "on a ROCm device; receive into host or CUDA"),
        ({"device": (99, 0)}, "type 99"),
        ({"device_type": CUDA}, "not where its __dlpack_device__ says"),
        ({"bits": 4}, "4 bits; view them as bytes"),
        ({"type_code": 3}, "pointers"),
        ({"data": None}, "no memory"),
        ({"data": 4096}, "not mapped"),
        ({"shape": None}, "no shape"),
        ({"shape": int64s(-1)}, "outside"),
        ({"shape": int64s(1 << 62), "bits": 64}, "outside"),
        ({"offset": (1 << 64) - 1}, "outside"),
    ],
)
def test_a_refusal_names_the_cause_and_keeps_nothing(settings, cause):
    producer = Producer(owned(DATA), **settings)
    with pytest.raises(aiordma.AccessError, match=cause) as caught:
        flat_view(producer, write=True)
    assert caught.tb is not None and producer.deleted == len(producer.requests)


def test_a_producer_that_fails_or_gives_no_fresh_capsule_is_refused():
    def fail(**_):
        raise BufferError("it is sharded")

    with pytest.raises(aiordma.AccessError, match="it is sharded"):
        flat_view(SimpleNamespace(__dlpack__=fail))
    capsule = owned(DATA).__dlpack__()
    repeats = SimpleNamespace(__dlpack__=lambda: capsule)
    assert flat_view(repeats) == DATA
    with pytest.raises(aiordma.AccessError, match="not an unused DLPack capsule"):
        flat_view(repeats)


@pytest.mark.parametrize("readonly", [False, True])
def test_a_legacy_capsule_is_writable_if_the_array_interface_says_so(readonly):
    producer = Producer(owned(DATA), version=None)
    producer.__array_interface__ = {"data": (0, readonly)}
    assert flat_view(producer).readonly == readonly


async def view_jax_arrays():
    import jax

    for dtype in map(jax.numpy.dtype, ["float32", "bfloat16", "float8_e4m3fn"]):
        array = jax.device_put(owned(DATA).view(dtype), jax.devices("cpu")[0])
        view = flat_view(array, in_place=True)
        assert view == DATA and view.readonly
        array.delete()
        assert view == DATA
        with pytest.raises(aiordma.AccessError, match="deleted, or donated"):
            flat_view(array)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs jax")
async def test_jax_arrays_are_sources_and_never_destinations():
    """In a child, since a process that has used jax cannot fork."""
    await in_child("asyncio", view_jax_arrays)


def test_gpu_memory_without_torch_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert flat_view(Producer(owned(DATA))) == DATA
    with pytest.raises(aiordma.AccessError, match="pip install torch"):
        flat_view(Producer(owned(DATA), device=(CUDA, 0)))


def test_gpu_memory_needs_tensors_that_can_be_on_a_gpu(gpu):
    gpu.is_available = lambda: False
    with pytest.raises(aiordma.AccessError, match="install a build for CUDA"):
        flat_view(Producer(owned(DATA), device=(CUDA, 0)))


def on_gpu(gpu, data, stream=None, **settings):
    tensor = gpu.tensor(sys.modules["torch"].from_numpy(owned(data)), stream)
    return Producer(tensor.numpy().view("f4"), device=(CUDA, 0), **settings)


@each_version
def test_gpu_arrays_become_tensors_and_are_told_the_stream(gpu, version):
    side = gpus.Stream()
    producer = on_gpu(gpu, DATA, side, version=version)
    with using_stream(side):
        view = flat_view(producer)
    assert isinstance(view, GpuMemory) and view.readonly == (version is None)
    assert view.copy_now() == DATA
    flat_view(producer)
    gpu.current_stream(None).cuda_stream = 0  # which DLPack calls 1
    flat_view(producer)
    streams = [request["stream"] for request in producer.requests]
    assert streams == [side.cuda_stream, id(gpu.current_stream(None)), 1]
    assert producer.deleted == 2
    del view
    assert producer.deleted == 3


def test_gpu_memory_that_cannot_become_tensors_is_given_back(gpu, monkeypatch):
    monkeypatch.setattr("aiordma._memory.gpu._tensor_from", lambda capsule: 1 / 0)
    producer = on_gpu(gpu, DATA)
    with pytest.raises(ZeroDivisionError):
        flat_view(producer)
    assert producer.deleted == 1


@pytest.mark.transports("shm", "tcp")
async def test_gpu_arrays_travel_as_tensors_do(gpu, pair):
    near, far = pair
    source, like_cupy = on_gpu(gpu, DATA, version=None), on_gpu(gpu, bytes(64), version=None)
    like_cupy.__cuda_array_interface__ = {"data": (0, False)}
    await near.queue("raw", bytes).send(source)
    assert await far.queue("raw", bytes).recv() == DATA
    async with far.expose(source, "r") as grant:
        await near.read(grant.remote, like_cupy)
        with aiordma.register(source) as buffer:
            for read_only in (source, buffer):
                with pytest.raises(aiordma.AccessError, match="read-only"):
                    await near.read(grant.remote, read_only)
    assert np.array_equal(like_cupy.array.view("u1"), owned(DATA))
