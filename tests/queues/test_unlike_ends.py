"""The two ends declare different types, as during an upgrade."""

import itertools
from typing import Annotated, Any, NewType

import msgspec
import numpy as np
import pytest
from numpy.typing import NDArray

import aiordma

from ..support.helpers import MIB, noise

pytestmark = [pytest.mark.anyio, pytest.mark.transports("shm")]

SIZES = 0, 100, MIB + MIB // 4
BYTES_ARRIVE_AS = {
    bytes: bytes,
    bytes | None: bytes,
    bytes | int: bytes,
    NewType("Blob", bytes): bytes,
    Annotated[bytes, msgspec.Meta(title="blob")] | None: bytes,
    Any: bytes,
    bytearray: bytearray,
    memoryview: memoryview,
    memoryview | None: memoryview,
    memoryview | int: memoryview,
}


async def carry(pair, item, sent_as, read_as, into=None):
    name = f"{sent_as} to {read_as}"
    await pair[0].queue(name, sent_as).send(item)
    return await pair[1].queue(name, read_as).recv(into=into)


@pytest.mark.parametrize("sent_as", [bytes, memoryview, bytes | None])
async def test_bytes_are_read_by_any_type_that_takes_them(pair, sent_as):
    for (read_as, arrives_as), size in itertools.product(BYTES_ARRIVE_AS.items(), SIZES):
        got = await carry(pair, noise(size), sent_as, read_as)
        assert type(got) is arrives_as and bytes(got) == noise(size)
        assert arrives_as is bytes or not memoryview(got).readonly
    for size in SIZES:
        await carry(pair, noise(size), sent_as, bytes | None, into := bytearray(size))
        assert into == noise(size)


async def test_what_does_not_fit_the_other_type_is_still_refused(pair):
    with pytest.raises(aiordma.MessageError, match="length <= 3"):
        await carry(pair, b"four", bytes, Annotated[bytes, msgspec.Meta(max_length=3)] | None)
    with pytest.raises(aiordma.MessageError, match="Expected `bytes`, got"):
        await carry(pair, None, bytes | None, bytes)
    with pytest.raises(aiordma.MessageError, match="stays in the queue: it is NoneType"):
        await carry(pair, None, bytes | None, memoryview | None, bytearray(1))


async def test_arrays_tensors_and_descriptors_are_read_with_or_without_none(pair):
    torch = pytest.importorskip("torch")
    remote = (await pair[0].expose(b"x", "r")).remote
    items = [(remote, aiordma.RemoteBuffer)]
    for size in SIZES:
        array = np.frombuffer(bytearray(noise(size)), "u1")
        items += (array, np.ndarray), (array, NDArray[np.uint8])
        items += [(torch.from_numpy(array), torch.Tensor)]
    for item, kind in items:
        for ends in itertools.permutations((kind, kind | None)):
            got = await carry(pair, item, *ends)
            assert type(got) is type(item) and np.all(np.asarray(got == item))
