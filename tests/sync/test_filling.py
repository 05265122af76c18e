"""The timeout of `recv(into=)`, and `send_many` of more than fits in memory."""

import signal
import time
from contextlib import suppress

import numpy as np
import pytest

import aiordma
from aiordma import sync

from ..support.helpers import KIB, MIB, noise
from ..support.slow_link import run_on_slow_link

on_one_transport = pytest.mark.transports("shm")


def connected(config=None):
    with sync.listen(port=0, config=config) as listener:
        return sync.connect("127.0.0.1", listener.port, config=config), listener.accept()


def poll_for_a_slow_message():
    """How many polls timed out, and how many of those had changed the memory."""
    near, far = connected(aiordma.Config(peer_timeout=2))
    into, timeouts, torn = np.zeros(MIB + MIB // 4, "u1"), 0, 0
    back, sending = far.queue("q", np.ndarray), None
    while True:
        with suppress(TimeoutError):
            back.recv(into=into, timeout=0.01)
            return timeouts, torn, bool(into.all())
        timeouts, torn = timeouts + 1, torn + bool(into.any())
        # With the next call, which is then waiting when the message begins.
        sending = sending or sync.submit(send_soon, near.queue("q", np.ndarray), into + 1)


async def send_soon(queue, item):
    while not queue._gate.loop._scheduled:
        await aiordma._loop.current_driver().pause()
    await queue._inner.send(item)
