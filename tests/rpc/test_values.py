"""Values behave the same at every size, and definitions can go to other processes."""

import copy
import pickle
from typing import NewType

import numpy as np
import pytest

from aiordma import rpc
from aiordma.pipeline import Pipeline, StageError
from aiordma.pipeline._hop import StageLost
from aiordma.rpc._errors import NoService

from ..support.helpers import KIB, background, noise
from ..support.workers import BYTES, ECHO, WHO, Job, Stall

pytestmark = [pytest.mark.anyio, pytest.mark.transports("shm")]


@pytest.mark.parametrize(
    "kind", [bytes | None, memoryview | None, bytearray, NewType("Blob", bytes)], ids=str
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_method_of_bytes_is_read_by_any_type_that_takes_them(pair, kind):
    newer, client = rpc.Method("bytes", kind, kind), rpc.Client(pair[0])
    service = rpc.Service()

    @service.handle(newer)
    async def echo(data):
        assert not isinstance(data, memoryview) or not data.readonly
        return data

    async with background(service, pair[1]), background(Stall().service, pair[0]):
        for data in map(noise, (0, 5, 64 * KIB, 200 * KIB)):
            assert await client.call(BYTES, data) == data
            assert await rpc.Client(pair[1]).call(rpc.Method("bytes", bytes, kind), data) == data


async def call_with(conn, pipe, method, stream):
    """A role."""
    reply = await rpc.Client(conn).call(method, Job("sent", np.arange(3)))
    pipe.send((reply.data.tolist(), repr(stream), stream.idempotent))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_method_can_be_given_to_a_spawned_process(spawn):
    peer = await spawn(call_with, ECHO, rpc.Stream("words", str, str, idempotent=True))
    async with background(Stall().service, peer.conn):
        assert await peer.said() == ([0, 1, 2], "<aiordma.rpc.Stream 'words'>", True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_public_values_can_be_copied(clone):
    for error in (
        rpc.RemoteError("KeyError", "no expert"),
        rpc.Unavailable("gone"),
        NoService("not there"),
        StageError(2, "node:1", "KeyError", "x"),
        StageLost(2, "node:1", "BrokenError", "x"),
    ):
        again = clone(error)
        assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))
    worker = rpc.Worker(
        address="node:1", state="down", labels=frozenset("x"), in_flight=0, transport=None, error=""
    )
    assert clone(worker) == worker
    assert (
        clone(rpc.Method[Job, Job]("echo", Job, Job, enc_hook=repr))._request.hooks.enc_hook is repr
    )
    service = rpc.Service(["gpu"], max_calls=2)
    service.handle(BYTES, threads=1)(bytes)
    assert clone(service).labels == {"gpu"}


async def test_numpys_numbers_are_numbers(pair):
    service, two = rpc.Service(max_calls=np.int64(2)), np.int64(2)
    service.handle(WHO, threads=two)(str)
    Pipeline("node", int, in_flight=two)
    async with background(service, pair[1]):
        for timeout in np.int64(60), np.float32(60):
            assert await rpc.Client(pair[0]).call(WHO, None, timeout=timeout) == "None"
    with pytest.raises(ValueError, match="whole number"):
        rpc.Service(max_calls=True)
