"""Telling which parts lie in one allocation, and pinning them together."""

import ctypes
import mmap

import numpy as np
import pytest

import aiordma
from aiordma._memory import borrow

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
def test_parts_of_one_allocation_are_covered_by_one_pin(kind):
    whole, another = WHOLES[kind](DATA), WHOLES[kind](DATA)
    with borrow([whole[8000:], another[:8], whole[8:16]], write=False) as loan:
        high, other, low = loan.pins
        assert high is low is not other
        assert low.address + low.nbytes == sum(loan.layout.ranges()[0])
        assert low.nbytes == len(DATA) - (0 if kind in ("allocated", "registered") else 8)
        del whole, another
        assert b"".join(loan.views(0, loan.nbytes)) == DATA[8000:] + DATA[:16]


def test_parts_with_an_unknown_owner_or_far_apart_are_pinned_apart():
    unknown, large = memoryview((ctypes.c_ubyte * 32)()), owned(bytes(1 << 20))
    for whole in (unknown, large):
        with borrow([whole[:8], whole[-8:]], write=False) as loan:
            assert [pins.nbytes for pins in loan.pins] == [8, 8]


def test_parts_that_are_pinned_together_notice_when_their_allocation_moves():
    whole = owned(DATA)
    with borrow([whole[:8], whole[-8:]], write=False) as loan:
        assert loan.is_intact()
        whole.resize(4096, refcheck=False)
        assert not loan.is_intact(8, 8)
