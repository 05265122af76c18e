"""Whole synchronous programs. `python -m` runs the one that is named, which must print nothing."""

import importlib.machinery
import os
import random
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress

import numpy as np

import aiordma
from aiordma import objects, rpc, sync

from . import fabric


def connected():
    with sync.listen(port=0) as listener:
        return sync.connect("127.0.0.1", listener.port), listener.accept()


def let_signals_in():
    """A Ctrl-C that came too late to stop a send is raised where Python next looks for signals."""


def ctrl_c(role):
    """The main thread sends or receives under a hail of signals. Another is its peer."""
    count, dice = 1500, random.Random(0)
    out, back = (conn.queue("q", tuple[int, bytes], capacity=4) for conn in connected())
    sizes = [dice.choice([0, 0, 0, 5000, 1_200_000]) for _ in range(count)]
    received, state = [], {"armed": False, "raised": 0}

    def interrupt(*_):
        if state["armed"]:
            state["armed"] = False
            state["raised"] += 1
            raise KeyboardInterrupt

    def send_all(state):
        number = 0
        while number < count:
            try:
                item = number, bytes(sizes[number])
                state["armed"] = True
                out.send(item)
                number += 1
                state["armed"] = False
                let_signals_in()
            except KeyboardInterrupt:
                pass

    def receive_all(state):
        while len(received) < count:
            try:
                state["armed"] = True
                item = back.recv()
                state["armed"] = False
                received.append(item[0])
            except KeyboardInterrupt:
                pass

    ours, theirs = (send_all, receive_all) if role == "send" else (receive_all, send_all)
    signal.signal(signal.SIGALRM, interrupt)
    while state["raised"] <= 20:  # how many signals land inside a call is up to the scheduler
        received.clear()
        (peer := threading.Thread(target=theirs, args=[{}], daemon=True)).start()
        signal.setitimer(signal.ITIMER_REAL, 0.00023, 0.00023)
        ours(state)
        signal.setitimer(signal.ITIMER_REAL, 0)
        peer.join()
        assert received == list(range(count))
    with suppress(TimeoutError):
        raise AssertionError(f"one too many: {back.recv(timeout=0.05)}")


def ctrl_c_as_a_send_ends():
    out, back = (conn.queue("q", int, capacity=1) for conn in connected())
    handled = []

    def interrupt(*_):
        if out._ends.waiting_sends and not handled:
            handled.append(True)
            assert [back.recv(), back.recv()] == [0, 1]
            raise KeyboardInterrupt

    out.send(0)
    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    stage = "sending"
    with suppress(KeyboardInterrupt):
        out.send(1)
        stage = "sent"
        let_signals_in()
        stage = "never interrupted"
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert stage == "sent", stage


def exits_with_everything_open():
    stuck, service = rpc.Method("stuck", None, None), rpc.Service()
    entered = threading.Semaphore(0)
    service.handle(stuck, threads=1)(lambda _: (entered.release(), time.sleep(600)))
    for handler in (service, lambda conn: (entered.release(), conn.queue("q", int).recv())):
        conn = sync.connect("127.0.0.1", sync.serve(handler, port=0).port)
        sync.submit(sync.Client(conn).call, stuck, None)
        entered.acquire()
    near, far = connected()
    remote = far.expose(np.zeros(1 << 22), "w").remote
    sync.submit(far.queue("q", int).recv)

    def write_for_ever():
        with suppress(aiordma.Error):
            while True:
                near.write(remote, bytes(1 << 25))

    threading.Thread(target=write_for_ever, daemon=True).start()
    near.write(remote, bytes(1 << 25))


def forks():
    near, far = connected()
    server = sync.serve(objects.ObjectService(objects.MemoryStore()), port=0)
    with warnings.catch_warnings(action="ignore"):  # of forking beside threads
        child = os.fork()
    if not child:
        with suppress(aiordma.ClosedError):
            near.queue("q", int).send(1)
            os._exit(1)
        with near, sync.connect("127.0.0.1", server.port) as conn:
            sync.ObjectClient(conn).put("from", b"the child")
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    near.queue("q", int).send(2)
    assert far.queue("q", int).recv() == 2
    assert sync.ObjectClient(sync.connect("127.0.0.1", server.port)).get("from") == b"the child"


class Samples:
    def __init__(self, port):
        self.port, self.client = port, None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.client = self.client or sync.ObjectClient(sync.connect("127.0.0.1", self.port))
        return self.client.get(str(index))[0]


def trains():
    """It computes for longer than `connect_timeout`, and its workers connect and read meanwhile."""
    import torch

    warnings.simplefilter("ignore")  # of forking beside threads
    config = aiordma.Config(connect_timeout=2)
    with sync.serve(objects.ObjectService(objects.MemoryStore()), port=0, config=config) as server:
        with sync.connect("127.0.0.1", server.port) as conn:
            for index in range(8):
                sync.ObjectClient(conn).put(str(index), bytes([index]))
        for start, workers in ("fork", 2), ("spawn", 1):
            loader = torch.utils.data.DataLoader(
                Samples(server.port), 4, num_workers=workers, multiprocessing_context=start
            )
            batches, weights, until = iter(loader), torch.eye(64), time.monotonic() + 2.1
            while time.monotonic() < until or not server._inner.connections:
                weights = weights @ weights
            assert torch.cat(list(batches)).tolist() == list(range(8))


def forks_while_the_loop_imports():
    class SlowFinder:
        def find_spec(self, name, path, target=None):
            if name == "aiordma._transports.tcp" and os.getpid() == parent:
                spec = importlib.machinery.PathFinder.find_spec(name, path)
                load = spec.loader.exec_module
                spec.loader.exec_module = lambda m: (importing.set(), time.sleep(0.3), load(m))
                return spec

    parent, importing = os.getpid(), threading.Event()
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
    sys.meta_path.insert(0, SlowFinder())
    with sync.listen(port=0) as listener:
        connecting = threading.Thread(
            target=lambda: sync.connect("localhost", listener.port).close()
        )
        connecting.start()
        assert importing.wait(60)
        if not (child := os.fork()):
            signal.alarm(60)
            sync.connect("127.0.0.1", listener.port).close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        connecting.join()


if __name__ == "__main__":
    fabric.install_from_environment()
    globals()[sys.argv[1]](*sys.argv[2:])
