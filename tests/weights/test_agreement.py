"""Tensors that are taken for one another: ties, ranks' copies, and shards."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import aiordma
from aiordma import weights
from aiordma.weights import _shards
from aiordma.weights._boxes import Box
from aiordma.weights._catalog import Catalog
from aiordma.weights._plan import Plan
from aiordma.weights._wire import Entry

pytestmark = [pytest.mark.anyio, pytest.mark.transports("tcp")]


async def test_names_tied_in_the_replica_alone_must_have_equal_values(publisher, subscribe):
    subscriber, values, tied = await subscribe(), np.arange(100_000), np.zeros(100_000, int)
    await publisher.publish({"a": values, "b": (other := values.copy())}, 1)
    assert await subscriber.update({"a": tied, "b": tied}) == 1
    other[777] = 0
    await publisher.publish({"a": values, "b": other}, 2)
    with pytest.raises(weights.MismatchError, match="'a' and 'b' are one tensor here"):
        await subscriber.update({"a": tied, "b": tied})
    assert subscriber.version == 1 and np.array_equal(tied, values)


@pytest.mark.parametrize("view", [np.transpose, lambda array: array[1:]])
async def test_so_must_names_that_share_memory_in_another_way(publisher, subscribe, view):
    subscriber, values, own = await subscribe(), np.arange(12.0).reshape(3, 4), np.zeros((3, 4))
    values[1, 1] = np.nan
    await publisher.publish({"a": values, "b": view(values).copy()}, 1)
    await subscriber.update({"a": own, "b": view(own)})
    np.testing.assert_equal(own, values)
    await publisher.publish({"a": values, "b": -view(values)}, 2)
    with pytest.raises(weights.MismatchError, match="shares memory with another"):
        await subscriber.update({"a": own, "b": view(own)})
    assert subscriber.version is None


async def test_ranks_must_agree_on_a_plain_array_but_not_on_a_buffer(ranks):
    publishers, subscriber = await ranks(2)
    for rank, publisher in enumerate(publishers):
        own = {"expert": np.full(99_999, rank), "norm.running_mean": np.full(3, rank + 7)}
        await publisher.publish(own | {"shared": np.arange(99_999)}, 1)
    with pytest.raises(weights.MismatchError, match="different values as 'expert'"):
        await subscriber.fetch()
    async with subscriber.tensors() as parts:
        with pytest.raises(weights.MismatchError, match="different values as 'expert'"):
            await anext(parts)
    state = {"shared": np.zeros(99_999, int), "norm.running_mean": np.zeros(3, int)}
    await subscriber.update(state, version=1)
    np.testing.assert_equal(state, {"shared": np.arange(99_999), "norm.running_mean": [7] * 3})


def test_shards_that_overlap_by_as_much_as_they_leave_out_are_refused():
    boxes = Box((0,), (4,)), Box((2,), (4,))
    held = [[Entry("w", "numpy", "uint8", 1, (8,), box, 0, "distributed")] for box in boxes]
    shards = list(_shards.shards_of([("w", np.zeros(8, "u1"))], write=True))
    with pytest.raises(weights.MismatchError, match="in different ways"):
        Plan(shards, (), Catalog(held), ["tcp"] * 2)


def test_the_box_of_sharded_tensors_is_what_torch_gives_each_rank():
    torch = pytest.importorskip("torch")
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    kinds = [Replicate(), Shard(0), *(_StridedShard(0, split_factor=n) for n in (2, 3, 6))]
    outcomes = set()
    for mesh, size in itertools.product([(2, 2), (2, 3), (2, 3, 2)], [5, 24]):
        for placements in itertools.product(kinds, repeat=len(mesh)):
            coordinate, rows = [count - 1 for count in mesh], torch.arange(size)
            coordinate[size % 2] = 0
            for placement, count, index in zip(placements, mesh, coordinate, strict=True):
                if not isinstance(placement, Replicate):
                    rows = placement._split_tensor(rows, count, with_padding=False)[0][index]
            device_mesh = SimpleNamespace(size=mesh.__getitem__)
            tensor = SimpleNamespace(shape=(size,), placements=placements, device_mesh=device_mesh)
            outcomes.add(is_one_block := bool((rows.diff() == 1).all()))
            if is_one_block:
                (start,), (length,) = _shards._box_of(tensor, coordinate)
                assert list(range(start, start + length)) == rows.tolist()
            else:
                with pytest.raises(aiordma.AccessError, match="not one block"):
                    _shards._box_of(tensor, coordinate)
    assert outcomes == {True, False}
