"""What is asked of CUDA: which streams are waited for, copies across parts, and the driver."""

import os
import sys
import threading
import weakref
from types import SimpleNamespace

import anyio
import pytest

import aiordma
from aiordma._loop import off_loop
from aiordma._memory import borrow, cuda_driver
from aiordma._memory.gpu import (
    Bounce,
    GpuParts,
    _callers_stream,
    _copy_stream,
    _current_stream,
    _settled,
    using_stream,
)
from aiordma._memory.staging import IncomingWrites, Staging
from aiordma._memory.views import flat_view

from ..support import gpus
from ..support.helpers import noise

pytestmark = pytest.mark.anyio


@pytest.fixture
def gpu(monkeypatch):
    pytest.importorskip("torch")
    return gpus.StandIn(monkeypatch, "dma-buf")


def values(data):
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def on_second_gpu(view):
    view.device = "second"
    return view


def test_a_dmabuf_is_of_whole_pages_around_the_tensors(gpu):
    view = flat_view(gpu.tensor(values(noise(5000)))[1:])
    fd, start, length = view.export()
    assert os.fstat(fd).st_size == length
    os.close(fd)
    assert start <= view.address < view.address + len(view) <= start + length
    gpu.path = "staged"
    with pytest.raises(OSError, match="CUDA_ERROR_NOT_SUPPORTED"):
        view.export()


def test_without_cuda_bindings_dmabuf_names_them(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setattr(cuda_driver, "_driver", cuda_driver._driver.__wrapped__)
    with pytest.raises(RuntimeError, match="pip install cuda-bindings"):
        cuda_driver.export_dmabuf(4096, 4096)


@pytest.mark.parametrize("has_package", [True, False])
def test_tensors_are_flushed_by_the_driver_or_else_by_a_copy(gpu, has_package):
    gpu.driver = gpu.driver if has_package else None
    view = flat_view(gpu.tensor(values(b"abc")))
    view.show_card_writes()
    copies = gpu._copies[view.device]
    assert (gpu.flushes, copies.events, copies.work) == ((1, 0, []) if has_package else (0, 1, []))
    assert gpu.current_stream(None).work, "it waited for the program's kernels"


def test_a_failed_flush_of_tensors_is_an_error_unless_the_gpu_needs_none(gpu):
    view = flat_view(gpu.tensor(values(b"abc")))
    gpu.driver.can_flush = False
    with pytest.raises(aiordma.TransferError, match=r"NOT_SUPPORTED.*GPUDIRECT=false"):
        view.show_card_writes()
    for gpu.driver.ordering in (100, 200):
        view.show_card_writes()


def test_tensors_are_copied_on_a_stream_that_torch_gives_nobody_else(gpu):
    gpu.Stream = lambda *_, **options: options
    assert _copy_stream.__wrapped__("cuda:0") in gpu._streams.values()
    gpu.driver = None
    assert _copy_stream.__wrapped__("cuda:0") == {"priority": -1}


def test_the_simulated_driver_has_the_names_and_values_of_nvidias():
    driver = pytest.importorskip("cuda.bindings.driver")
    for name, played in vars(gpus.Driver).items():
        if name.startswith("CU"):
            for each in played:
                assert getattr(getattr(driver, name), each.name).value == each.value
        elif name.startswith("cu"):
            assert callable(getattr(driver, name))


@pytest.mark.parametrize(
    "named",
    [
        lambda stream: stream,
        lambda stream: stream.cuda_stream,
        lambda stream: SimpleNamespace(ptr=stream.cuda_stream),
        lambda stream: SimpleNamespace(__cuda_stream__=lambda: (0, stream.cuda_stream)),
        lambda stream: SimpleNamespace(__cuda_stream__=(0, stream.cuda_stream)),
    ],
)
async def test_tensors_wait_for_the_named_stream_alone(gpu, named):
    side = gpus.Stream()
    tensor, other = gpu.tensor(values(b"abc"), side), gpu.tensor(values(b"def"))
    with using_stream(named(side)):
        view = flat_view(tensor)
    await view.settled()
    assert bytes(tensor) == b"abc" and not other.any()
    await flat_view(other).settled()
    assert bytes(other) == b"def"


@pytest.mark.parametrize("handle", [0, 1])
async def test_tensors_wait_for_the_default_stream_by_either_handle(gpu, handle):
    tensor = gpu.tensor(values(b"abc"))
    gpu.current_stream = lambda device: gpus.Stream()
    with using_stream(handle):
        view = flat_view(tensor)
    await view.settled()
    assert bytes(tensor) == b"abc"


def test_tensors_keep_the_owner_of_their_stream(gpu):
    class Owner:
        ptr = 0

    owner = Owner()
    with using_stream(owner):
        view = flat_view(gpu.tensor(values(b"abc")))
    alive = weakref.ref(owner)
    del owner
    assert alive()
    del view
    assert not alive()


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        ("cuda:0", "not str"),
        (True, "not bool"),
        (-1, "-1 is not the handle"),
        (SimpleNamespace(ptr=None), "not SimpleNamespace"),
        (SimpleNamespace(__cuda_stream__=lambda: (1, 64)), r"gave \(1, 64\)"),
    ],
)
def test_what_is_no_stream_is_refused_without_torch(monkeypatch, stream, cause):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    with pytest.raises(TypeError, match=cause):
        using_stream(stream)
    with using_stream(64):
        assert flat_view(b"abc") == b"abc"


async def test_tensors_in_parts_cost_an_event_for_each_stream_and_a_flush_for_each_gpu(gpu):
    side = gpus.Stream()
    tensors = [gpu.tensor(values(b"abc"), stream) for stream in (None, None, side, side)]
    views = [flat_view(bytearray(2)), *map(flat_view, tensors[:2])]
    with using_stream(side):
        views += flat_view(tensors[2]), on_second_gpu(flat_view(tensors[3]))
    parts = GpuParts(views)
    await parts.settled()
    parts.show_card_writes()
    assert len(parts) == 14 and all(bytes(tensor) == b"abc" for tensor in tensors)
    assert (side.events, gpu.current_stream(None).events, gpu.flushes) == (1, 1, 2)


async def test_staging_straddles_tensors_and_host_parts(gpu, monkeypatch):
    monkeypatch.setattr("aiordma._memory.staging.CHUNK", 32)
    data = noise(100)
    first, host = gpu.tensor(values(data[:30])), bytearray(data[30:35])
    second, third = gpu.tensor(values(data[35:36])), gpu.tensor(values(data[36:]))
    views = [flat_view(each) for each in (b"", first, b"", host, second, third, b"")]
    on_second_gpu(views[4])
    parts = GpuParts(views)
    await parts.settled()

    chunks = [[(20, 25), (0, 3)], [(30, 5), (99, 1), (35, 0)], [(35, 32)]]
    with Staging(parts, 32) as staging:
        for bounce, ranges in zip(staging.download(chunks), chunks, strict=True):
            expected = b"".join(data[offset : offset + length] for offset, length in ranges)
            assert bounce.view[: len(expected)] == expected

    data, writes = noise(100, 1), IncomingWrites(parts, 25)
    for offset in (75, 25, 0, 50):
        writes.place(offset, 25)[:] = data[offset : offset + 25]
    writes.finish(whole=True)
    assert [*gpu.values(first).tolist(), *host, *second.tolist(), *third.tolist()] == list(data)


async def test_one_pin_covers_tensors_of_one_storage(gpu):
    side = gpus.Stream()
    whole = gpu.tensor(values(noise(64)), side).view(sys.modules["torch"].int32)
    loan = borrow([whole[2:4], whole[9:]], False, side)
    assert loan.pins[0] is loan.pins[1]
    both = loan.pins[0].owner
    assert (both.address, len(both), loan.nbytes) == (whole[2:].data_ptr(), 56, 36)
    await both.settled()
    bounce = Bounce(both, 56)
    bounce.start([(0, 56)], to_gpu=False)
    bounce.wait()
    assert bounce.view == noise(64)[8:]
    whole.untyped_storage().resize_(0)
    assert both.anchor.has_moved()


def test_tensors_ask_torch_for_a_stream_object_once_for_each_stream(gpu, monkeypatch):
    torch, asked = sys.modules["torch"], []
    device, streams = torch.device("cuda", 3), [gpus.Stream(), gpus.Stream()]
    gpu.current_stream = lambda device: asked.append(device) or current
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda index: current.cuda_stream, raising=False
    )
    try:
        for current in streams * 2:
            assert _callers_stream(device) is current
    finally:
        _current_stream.cache_clear()
    assert asked == [device, device]


def test_a_view_keeps_its_bytes_when_tensors_are_pointed_elsewhere(gpu):
    tensor = gpu.tensor(values(b"abcdef"))[2:5]
    view = flat_view(tensor)
    tensor.set_(values(b"other"))
    assert view.copy_now() == b"cde"


@pytest.mark.anyio
async def test_many_waits_behind_one_kernel_hold_up_no_other_work_in_threads(monkeypatch):
    kernel_ended = threading.Event()
    event = SimpleNamespace(query=kernel_ended.is_set, synchronize=kernel_ended.wait)
    monkeypatch.setattr("aiordma._memory.gpu._work_so_far", lambda stream: event)
    async with anyio.create_task_group() as tasks:
        try:
            for _ in range(100):
                tasks.start_soon(_settled, ["a stream"])
            await anyio.wait_all_tasks_blocked()
            with anyio.fail_after(60):
                assert not await off_loop(kernel_ended.is_set)
        finally:
            kernel_ended.set()
