"""`timeout`, in the blocking `update`."""

import signal
import time

import anyio
import numpy as np
import pytest

from aiordma import sync
from aiordma.weights import _download

from ..support import replicas
from ..support.programs import expect, started
from .models import blank, model

pytestmark = [pytest.mark.usefixtures("small_chunks"), pytest.mark.transports("tcp")]


def test_a_timeout_bounds_only_the_wait_for_the_first_byte(configure, monkeypatch):
    async def read_chunk(self, index, *rest):
        await anyio.sleep(pause if index == 2 else 0)
        await original(self, index, *rest)

    original, state, pause = _download.Download._read_chunk, blank(), 0.3
    monkeypatch.setattr(_download.Download, "_read_chunk", read_chunk)
    with (
        sync.Publisher(port=0, config=configure()) as publisher,
        sync.Subscriber(f"127.0.0.1:{publisher.port}", config=configure()) as subscriber,
    ):
        with pytest.raises(TimeoutError, match="no new weights"):
            subscriber.update(state, timeout=np.float32(0.01))
        with pytest.raises(TypeError, match="number of seconds"):
            subscriber.update(state, timeout="1")
        publisher.publish(model(1), 1)
        while subscriber.version is None:
            try:
                assert subscriber.update(state, timeout=0) == 1
            except TimeoutError:  # on a busy machine
                assert not state["w"].any()
        np.testing.assert_equal(state, model(1))
        with pytest.raises(TimeoutError):
            sync.submit(subscriber.update, state, timeout=0.01).result(60)
        assert subscriber.version == 1
        with pytest.raises(TimeoutError, match="no new weights"), subscriber.tensors(timeout=0.01):
            pass
        publisher.publish(model(2), 2)
        pause = 1.2
        with subscriber.tensors(timeout=1) as parts:
            fetched = dict(parts)
        np.testing.assert_equal(fetched, model(2))


def test_a_frozen_trainer_ends_an_update_that_has_a_timeout_or_does_not_wait(
    configure, monkeypatch
):
    async def read_chunk(self, index, *rest):
        if index == 7:
            trainer.send_signal(signal.SIGSTOP)
            frozen_at.append(time.monotonic())
        await anyio.sleep(0.05 if index >= 7 else 0)
        await original(self, index, *rest)

    original, frozen_at = _download.Download._read_chunk, []
    monkeypatch.setattr(_download.Download, "_read_chunk", read_chunk)
    state = {"w": np.zeros_like(replicas.model(1)["w"])}
    with started("-m", "tests.support.replicas", "trainer") as trainer:
        address = expect(trainer, r"at (\S+)")[1]
        with sync.Subscriber(address, config=configure(peer_timeout=0.5)) as subscriber:
            subscriber.update({}, version=1)  # so that the trainer is known to be answering
            with pytest.raises(TimeoutError, match=r"moved no byte for 0\.5 s.*holds a mix"):
                subscriber.update(state, version=1, timeout=0.3)
            assert time.monotonic() - frozen_at[0] > 0.4 and subscriber.version is None
            assert subscriber.update(state, wait=False) is None
            monkeypatch.setattr(_download.Download, "_read_chunk", original)
            trainer.send_signal(signal.SIGCONT)
            assert subscriber.update(state) == 1
    np.testing.assert_equal(state, replicas.model(1))
