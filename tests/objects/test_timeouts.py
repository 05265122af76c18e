"""A blocking call's timeout leaves the caller's memory as it was, or says that it has not."""

from contextlib import contextmanager

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import sync
from aiordma.objects import MemoryStore, ObjectService, _memory

from ..support.helpers import KIB, noise

DATA = noise(512 * KIB)
STEP = len(DATA) // 16


@contextmanager
def reading(how, peer_timeout):
    config = aiordma.Config(transports="tcp", peer_timeout=peer_timeout)
    with (
        sync.serve(ObjectService(MemoryStore()), port=0) as server,
        sync.connect("127.0.0.1", server.port, config=config) as conn,
    ):
        (client := sync.ObjectClient(conn)).put("k", DATA)
        with client.open("k") as reader:
            get = lambda into, **options: client.get("k", into=into, length=len(DATA), **options)  # noqa: E731
            yield get if how == "get" else reader.readinto


def send_slowly(monkeypatch, pause):
    async def send(self, mover, offset, remote):
        for start in range(0, len(DATA), STEP):
            await mover.conn.write(remote[start:], DATA[start : start + STEP])
            await anyio.sleep(pause)

    monkeypatch.setattr(_memory._Object, "send", send)


@pytest.mark.parametrize("how", ["get", "readinto"])
def test_a_timeout_ends_only_the_wait_for_the_first_byte(monkeypatch, how):
    into = bytearray(len(DATA))
    with reading(how, peer_timeout=10) as read:
        with monkeypatch.context() as patch:
            patch.setattr(_memory._Object, "peek", lambda *_: anyio.sleep_forever())
            with pytest.raises(TimeoutError, match="did not answer"):
                read(into, timeout=0.05)
        assert not any(into)
        send_slowly(monkeypatch, 0.05)
        read(into, timeout=np.float32(0.5))
    assert into == DATA


def test_a_stall_after_that_says_that_the_memory_is_partly_written(monkeypatch):
    send_slowly(monkeypatch, 1000)
    with reading("get", peer_timeout=0.1) as read, pytest.raises(TimeoutError, match="partly"):
        read(bytearray(len(DATA)), timeout=0.5)
