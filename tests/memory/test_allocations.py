"""Telling which views lie in one allocation, and making one view that covers them."""

import ctypes
import mmap

import numpy as np
import pytest

import aiordma
from aiordma._base.raw import anchor_of
from aiordma._memory.views import allocation_of, covering, flat_view, start_of

from ..support.helpers import filled, noise
from ..support.kinds import mapped, owned

DATA = noise(8192)


def tensor(data):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(owned(data)).clone()


WHOLES = {
    "bytes": lambda d: memoryview(bytes(bytearray(d))),
    "bytearray": lambda d: memoryview(bytearray(d)),
    "mmap": lambda d: memoryview(mapped(d)),
    "array over a read-only mmap": lambda d: np.frombuffer(mapped(d, mmap.ACCESS_READ), "u1"),
    "array": owned,
    "allocated": lambda d: memoryview(filled(d)),
    "registered": lambda d: memoryview(aiordma.register(bytearray(d))),
    "tensors": tensor,
}


@pytest.mark.parametrize("kind", WHOLES)
def test_views_of_one_allocation_are_covered_by_one(kind):
    whole, another = WHOLES[kind](DATA), flat_view(WHOLES[kind](DATA))
    low, high = flat_view(whole[8:16]), flat_view(whole[8000:])
    assert allocation_of(low) == allocation_of(high) != allocation_of(another)
    both = covering(low, len(DATA) - 8)
    assert (start_of(both), both.readonly) == (start_of(low), low.readonly)
    with pytest.raises(aiordma.AccessError, match="reach outside"):
        covering(low, len(DATA) - 7)
    del whole, low, high
    assert both == DATA[8:]


def test_an_unknown_owner_is_no_allocation():
    assert allocation_of(flat_view((ctypes.c_ubyte * 8)())) is None
    assert allocation_of(flat_view(b"")) is None


def test_a_covering_view_notices_when_its_allocation_moves():
    whole = owned(DATA)
    both = covering(flat_view(whole[:8]), len(DATA))
    assert not anchor_of(both).has_moved()
    whole.resize(4096, refcheck=False)
    assert anchor_of(both).has_moved()
