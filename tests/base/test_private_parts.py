"""The private parts of other libraries that aiordma relies on. A test fails if one changes.

Three more are tested where they are used, since each needs a peer, a cluster or a device:

- the fields behind a tensor's `_cdata`, by `test_freed_tensors_are_not_written_to`;
- Ray's `rdt_manager`, by `tests/support/ray_program.py`;
- the C structures in pyverbs' objects, which `via_pyverbs.py` checks on opening a device.
"""

import asyncio
import sys
import threading
import weakref
from types import SimpleNamespace

import anyio
import msgspec
import numpy as np
import pytest
import trio
from numpy.lib.stride_tricks import as_strided

from aiordma._base.guard import Guard
from aiordma._base.raw import Received, allocation_of, anchor_of, is_unshared, tensor_over
from aiordma._base.survey import Survey, TooLarge, trail_to
from aiordma._loop import current_driver
from aiordma._memory.autograd import change_counter
from aiordma._memory.frees import notes_on
from aiordma._memory.views import flat_view
from aiordma.rpc._threads import Threads
from aiordma.weights._shards import local_of, storage_of


def guard_and_its_questions(*, is_trio):
    questions = []
    driver = SimpleNamespace(
        identity=None, is_trio=is_trio, running_loop=lambda: questions.append(1)
    )
    return Guard(driver), questions


@pytest.mark.anyio
async def test_cpythons_context_ver_changes_with_each_step_of_a_task_and_only_then():
    guard, questions = guard_and_its_questions(is_trio=True)  # which rules out the other shortcut
    for step in (1, 2, 3):
        guard.check_thread()
        guard.check_thread()
        assert len(questions) == step
        await anyio.lowlevel.checkpoint()


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the public way is cheap from 3.12")
def test_asyncio_names_its_run_in_the_threads_dict():
    guard, questions = guard_and_its_questions(is_trio=False)

    async def steps():
        for _ in range(3):
            guard.check_thread()
            await asyncio.sleep(0)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(steps())
    assert len(questions) == 1
    guard.check_thread()
    assert len(questions) == 2


@pytest.mark.parametrize("options", [{}, {"gc": False}, {"dict": True}, {"weakref": True}], ids=str)
def test_a_structs_fields_follow_its_header(options):
    base = msgspec.defstruct("Base", ["first"], **options)
    record = msgspec.defstruct("Record", ["second"], bases=(base,))(b"a" * 1000, b"b" * 3000)
    for field in (record.first, record.second):
        assert trail_to(id(field), record) == [record, field]
    Survey(4020).prepare([record])
    with pytest.raises(TooLarge):
        Survey(4000).prepare([record])


def test_numpy_names_the_base_of_a_strided_array_as_expected():
    array = np.zeros(8)
    assert allocation_of(flat_view(as_strided(array))) == id(array)


class Note:
    pass


def note_on(memory):
    """A weak reference to something that only the notes on that memory keep."""
    note = notes_on(anchor_of(flat_view(memory)))["note"] = Note()
    return weakref.ref(note)


def test_numpys_handler_tells_when_an_array_is_freed():
    array = np.zeros(8)
    note = note_on(array)
    assert note() is not None
    del array
    assert note() is None


def test_torchs_deleter_tells_when_tensors_are_freed():
    tensor = pytest.importorskip("torch").zeros(8)
    note = note_on(tensor)
    assert note() is not None
    tensor.untyped_storage().resize_(0)
    assert note() is None


def test_torch_counts_the_tensors_that_use_a_storage():
    tensor = pytest.importorskip("torch").zeros(8)
    view = flat_view(tensor)
    assert not is_unshared(view)
    del tensor
    assert is_unshared(view)


def test_torch_makes_tensors_of_capsules_and_counts_their_changes():
    pytest.importorskip("torch")
    unsigned_bytes = 1, 8
    tensor = tensor_over((2,), unsigned_bytes, Received(memoryview(bytearray([1, 2, 3])), 3), 1)
    assert tensor.tolist() == [2, 3]
    before = tensor._version
    change_counter()([tensor])
    assert tensor._version == before + 1


def test_torch_names_the_hooks_bases_and_shards_of_tensors():
    torch = pytest.importorskip("torch")
    from torch.distributed.tensor import DTensor

    layer = torch.nn.Linear(2, 2)
    assert not layer._state_dict_hooks and hasattr(layer.state_dict(), "_metadata")
    layer.register_state_dict_post_hook(lambda *_: None)
    assert layer._state_dict_hooks
    row = layer.weight[1]
    assert row._base is layer.weight and row._cdata != layer.weight._cdata
    assert storage_of(row) == storage_of(layer.weight) != storage_of(layer.bias)
    assert local_of(DTensor) is DTensor._local_tensor and local_of(row) is row


def test_asyncio_lets_a_thread_act_as_a_loop():
    loop = SimpleNamespace()
    asyncio._set_running_loop(loop)
    try:
        assert asyncio.get_running_loop() is asyncio._get_running_loop() is loop
    finally:
        asyncio._set_running_loop(None)
    assert asyncio._get_running_loop() is None


@pytest.mark.anyio
async def test_anyios_and_trios_thread_locals_serve_a_generators_own_thread():
    def step():
        assert threading.current_thread().name == "aiordma-rpc"
        anyio.from_thread.check_cancelled()
        anyio.from_thread.run_sync(scope.cancel)
        try:
            anyio.from_thread.check_cancelled()
        except BaseException as error:
            noticed.append(error)

    noticed = []
    with Threads(1, None).for_generator() as run, anyio.CancelScope() as scope:
        await run(step)
    assert [type(error) for error in noticed] == [anyio.get_cancelled_exc_class()]


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_trios_runner_lets_a_callback_end_the_run(kind):
    def leave():
        raise kind

    async def main():
        current_driver().call_later(0, leave)
        await trio.sleep(60)

    with pytest.raises(kind):
        trio.run(main)
