"""Replicas that are killed or frozen, real models, and the largest sizes."""

import signal
import threading
import time

import numpy as np
import pytest

from aiordma import sync
from aiordma.weights import _plan

from ..support import replicas
from ..support.helpers import KIB
from ..support.programs import expect, run, started

REPLICAS = "-m", "tests.support.replicas"


@pytest.fixture
def publisher(transport, monkeypatch):
    monkeypatch.setenv("AIORDMA_TRANSPORTS", transport)
    with sync.Publisher(port=0) as publisher:
        publisher._inner._patience = 1.0  # `peer_timeout`, which the kernel need not hear of
        publisher.address = f"127.0.0.1:{publisher.port}"
        yield publisher


@pytest.mark.transports("shm", "tcp", "verbs")
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_late_replica_finishes_though_its_relay_fails(publisher, transport, monkeypatch, fault):
    monkeypatch.setattr(_plan, "chunk_bytes", lambda transport, total: 32 * KIB)
    publisher.publish(replicas.model(1), 1)
    state = {"w": np.zeros_like(replicas.model(1)["w"])}
    with (
        started(*REPLICAS, "stuck_half_way", publisher.address) as first,
        sync.Subscriber(publisher.address) as late,
    ):
        expect(first, "stuck")
        updating = sync.submit(late.update, state)
        while not state["w"].any():
            time.sleep(0.001)
        first.send_signal(fault)
        assert updating.result(200) == 1
        np.testing.assert_equal(state, replicas.model(1))
        if fault == signal.SIGSTOP:  # it has lost its snapshot by the time that it wakes
            while any(each.reading for each in publisher._inner._followers.copy().values()):
                time.sleep(0.01)
            for version in (2, 3):
                publisher.publish(replicas.model(version), version)
            first.send_signal(signal.SIGCONT)
            print(file=first.stdin, flush=True)
            expect(first, "^[23] True")


@pytest.mark.transports("tcp")
@pytest.mark.long
def test_a_hundred_thousand_arrays(publisher):
    values = np.arange(300_000, dtype="f4").reshape(-1, 3)
    publisher.publish({str(index): row for index, row in enumerate(values)}, 1)
    with sync.Subscriber(publisher.address) as subscriber:
        subscriber.update(state := {str(index): np.empty(3, "f4") for index in range(len(values))})
    assert np.array_equal(list(state.values()), values)


@pytest.mark.transports("shm")
@pytest.mark.long
def test_one_array_above_4_gib(publisher):
    """Each row is the same, so that only the snapshot and the replica take memory."""
    row = np.arange(1_000_003, dtype="u4")
    publisher.publish({"w": np.broadcast_to(row, (1080, len(row)))}, 1)
    with sync.Subscriber(publisher.address) as subscriber, subscriber.tensors() as parts:
        ((_, array),) = parts
    assert array.nbytes > 1 << 32 and (array[:, ::997] == row[::997]).all()
    assert np.array_equal(array[-1], row)


@pytest.mark.transports("tcp")
@pytest.mark.long
def test_distilgpt2s_tensors_go_from_a_training_loop_to_replicas(publisher):
    import torch
    import transformers

    def load():
        name = "distilbert/distilgpt2"
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def replica(model):
        with sync.Subscriber(publisher.address) as subscriber:
            subscriber.update(model.state_dict(), version=2, timeout=200)

    trained, *models = load(), load(), load()
    ids, optimizer = torch.arange(8)[None], torch.optim.SGD(trained.parameters(), 0.1)
    stale = trained(ids).logits
    threads = [threading.Thread(target=replica, args=[model]) for model in models]
    for thread in threads:
        thread.start()
    for step in (1, 2):
        trained(ids, labels=ids).loss.backward()
        optimizer.step()
        publisher.publish(trained.state_dict(), step)
    for thread, model in zip(threads, models, strict=True):
        thread.join()
        assert torch.equal(model(ids).logits, trained(ids).logits)
    assert not torch.equal(stale, trained(ids).logits)
    assert len(publisher._inner._snapshots[0].buffer) < 2.01 * trained.num_parameters()


@pytest.mark.transports("strict")
def test_fsdps_tensors_are_resharded_for_tensor_parallelism(transport, tmp_path):
    run(*REPLICAS, "resharding", tmp_path, AIORDMA_TRANSPORTS=transport)


@pytest.mark.long
def test_tensors_go_between_real_wrappers(tmp_path):
    run(*REPLICAS, "wrapped", tmp_path)


def test_weights_move_where_seccomp_denies_memfds():
    run(*REPLICAS, "without_memfds")
