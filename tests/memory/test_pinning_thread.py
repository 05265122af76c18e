"""The thread that pins memory goes on after its caller is cancelled, and must not be in the way."""

import itertools
import re
import sys
import threading
from functools import partial

import numpy as np
import pytest

import aiordma
from aiordma._loop import threads

from ..support.helpers import MIB, background, until

# Elsewhere the thread may hold a lock, for which the loop would wait.
PINNING_CODE = re.compile(r"aiordma/(_memory/|_rdma/regions|_transports/)")

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.transports("strict"),
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]


class PausedJob:
    """Stands in for `run_in_thread`. The job waits at its `line`th line of pinning."""

    def __init__(self, line):
        self.has_paused = False
        self.resume = threading.Event()
        self.threads = []
        self._lines_left = line

    def start(self, job):
        def run():
            sys.settrace(self._trace)
            job()

        self.threads.append(thread := threading.Thread(target=run))
        thread.start()

    def _trace(self, frame, event, argument):
        if event == "line" and PINNING_CODE.search(frame.f_code.co_filename):
            self._lines_left -= 1
            if not self._lines_left:
                self.has_paused = True
                self.resume.wait(60)
        return self._trace


@pytest.mark.parametrize(
    ("make", "resize"),
    [
        (bytearray, bytearray.clear),
        (partial(np.zeros, dtype="u1"), lambda array: array.resize(1, refcheck=False)),
    ],
    ids=["bytearray", "array"],
)
async def test_a_cancelled_caller_can_resize_its_memory_at_once(pair, monkeypatch, make, resize):
    near, far = pair
    remote = (await far.expose(aiordma.allocate(MIB), "r")).remote
    await near.read(remote, make(MIB))
    for line in itertools.count(1):
        job, memory = PausedJob(line), make(MIB)
        monkeypatch.setattr(threads, "run_in_thread", job.start)
        try:
            async with background(near.read, remote, memory) as outcome:
                await until(lambda job=job, outcome=outcome: job.has_paused or outcome.done())
            resize(memory)
        finally:
            job.resume.set()
            for thread in job.threads:
                thread.join()
        if not job.has_paused:
            break
    assert line > 10, "the memory was pinned in a thread"
