"""Memory that is resized to nothing and back may have its old address, but not its pages."""

import gc
import weakref

import numpy as np
import pytest

import aiordma

from ..support.helpers import KIB

pytestmark = [pytest.mark.anyio, pytest.mark.transports("strict", "verbs")]


def tensor_that_keeps_its_address(torch):
    """One that got its address back from the allocator, and the function that resizes it again."""
    # The first is larger than any hole in the heap, where a freed block would not stay put.
    for size in (256 << 20, 33 << 20, 256 * KIB, 4 * KIB) * 8:
        tensor = torch.empty(size, dtype=torch.uint8)

        def free_and_restore(tensor=tensor, size=size):
            address = tensor.data_ptr()
            tensor.untyped_storage().resize_(0)
            tensor.untyped_storage().resize_(size)
            return tensor.data_ptr() == address

        if any(free_and_restore() and free_and_restore() for _ in range(4)):
            return tensor[: 4 * KIB], free_and_restore
    raise AssertionError("the allocator never gave the same address")


async def test_tensors_whose_storage_comes_back_at_the_same_address(pair):
    torch = pytest.importorskip("torch")
    near, far = pair
    landed = bytearray(4 * KIB)
    remote = (await far.expose(landed, "w")).remote
    tensor, free_and_restore = tensor_that_keeps_its_address(torch)
    buffers = aiordma.register(tensor), aiordma.register(tensor[1:]), aiordma.register([tensor])
    await near.write(remote, buffers[0])
    free_and_restore()
    tensor.fill_(7)
    for buffer in buffers:
        with pytest.raises(aiordma.AccessError, match="register it again"):
            await near.write(remote, buffer)
    for value, memory in enumerate([tensor, aiordma.register(tensor)]):
        tensor.fill_(value)
        await near.write(remote, memory)
        assert landed == bytes([value]) * len(landed)


async def test_tensors_cannot_be_resized_while_the_peers_card_can_reach_them(pair):
    torch = pytest.importorskip("torch")
    tensor = torch.ones(KIB)
    for memory in (tensor, aiordma.register([tensor[:1], tensor[2:]])):
        async with pair[0].expose(memory, "r"):
            with pytest.raises(BufferError, match="revoke the grant first"):
                tensor.untyped_storage().resize_(0)
    assert tensor.untyped_storage().resize_(0).nbytes() == 0


async def test_tensors_that_were_pinned_are_freed_with_no_collection(pair):
    torch = pytest.importorskip("torch")
    tensor = torch.ones(KIB)
    storage = weakref.ref(tensor.untyped_storage())
    gc.disable()
    try:
        with aiordma.register(tensor) as buffer:
            await buffer.pin()
        del tensor, buffer
        assert storage() is None
    finally:
        gc.enable()


async def test_an_array_cannot_be_resized_while_it_is_pinned(pair):
    array = np.ones(KIB)
    with aiordma.register(array[8:]) as buffer:
        await buffer.pin()
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(0, refcheck=False)
    array.resize(0, refcheck=False)
