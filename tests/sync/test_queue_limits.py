"""The timeout of `recv(into=)`, and `send_many` of more than a queue holds."""

import concurrent.futures
import itertools

import numpy as np
import pytest

from aiordma import sync

from ..support.helpers import MIB
from ..support.slow_link import run_on_slow_link


def poll_for_a_slow_message():
    """What `into` holds after each call, until one has returned."""
    with sync.listen(port=0) as listener:
        near, far = sync.connect("127.0.0.1", listener.port), listener.accept()
    out, back = near.queue("q", np.ndarray), far.queue("q", np.ndarray)
    into, seen = np.zeros(MIB + MIB // 4, "u1"), []
    for attempt in itertools.count():
        receiving = sync.submit(back.recv, into=into, timeout=np.float32(0.1))
        if attempt == 1:
            sync.submit(out.send, into + 1)
        seen.append((type(receiving.exception()).__name__, np.unique(into).tolist()))
        if receiving.exception() is None:
            return seen


def test_a_timeout_does_not_cut_short_a_message_that_is_filling_memory():
    *timed_out, last = run_on_slow_link(poll_for_a_slow_message, rate="24mbit").value
    assert timed_out and all(each == ["TimeoutError", [0]] for each in timed_out)
    assert last == ["NoneType", [1]]


@pytest.mark.transports("shm")
def test_send_many_reads_a_generator_only_as_fast_as_it_sends(transport, monkeypatch, request):
    monkeypatch.setenv("AIORDMA_QUEUE_BYTES", "4MiB")
    out, back = (end.queue("q", np.ndarray) for end in request.getfixturevalue("ends"))
    array, made = np.empty(MIB // 2, "u1"), []

    def refilled(count):
        for number in range(count):
            array[:] = number
            made.append(number)
            yield array

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        sending = thread.submit(out.send_many, refilled(60))
        firsts = [(back.recv()[0], len(made)) for _ in range(60)]
        sending.result()
    assert [first for first, _ in firsts] == list(range(60))
    assert all(count < first + 30 for first, count in firsts)
    submitted = sync.submit(out.send_many, refilled(20))  # which must not wait for the reader
    assert [back.recv()[0] for _ in range(20)] == list(range(20)) and submitted.result() is None
    made.clear()
    with pytest.raises(TimeoutError, match=r"\(0.1 s\)"):
        out.send_many(refilled(250), timeout=0.1)
    assert len(made) < 30
