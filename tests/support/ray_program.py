"""Two Ray nodes, in two network namespaces. Run it in network and PID namespaces of its own."""

import asyncio
import gc
import os
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import ray
import torch
from ray.experimental import RDTManager, set_target_for_ref

import aiordma.ray

from .helpers import stop_process
from .programs import ROOT

aiordma.ray.register()
NEAR, FAR = "192.0.2.101", "192.0.2.102"


def tensors():
    grid = torch.arange(3 << 20, dtype=torch.float32).reshape(3, -1)
    odd = torch.tensor([1 + 2j]).conj(), torch.ones(3, requires_grad=True) * 2, torch.tensor(True)
    return {"grid": grid, "view": grid.T[:5].bfloat16(), "empty": torch.ones(0, 2), "odd": odd}


def check(received):
    torch.testing.assert_close(received, tensors(), rtol=0, atol=0)


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Actor:
    def __init__(self):
        """Ray's manager is slow to make here, so two threads that need it would each make one."""
        make = RDTManager.__init__
        RDTManager.__init__ = lambda manager: time.sleep(0.5) or make(manager)

    @ray.method(tensor_transport="aiordma")
    def make(self, make=tensors):
        return make()

    @ray.method(tensor_transport="aiordma")
    def make_watched(self):
        self.freed = threading.Event()
        weakref.finalize((tensor := torch.ones(1 << 20)).untyped_storage(), self.freed.set)
        return tensor

    @ray.method(tensor_transport="aiordma")
    def weights(self):
        self.model = torch.ones(1 << 20)
        return self.model

    def put(self):
        return [ray.put(torch.arange(9.0), _tensor_transport="aiordma")]

    def run(self, function, *arguments):
        return function(self, *arguments)


def fill(actor, refs):
    set_target_for_ref(refs[0], [target := torch.nn.Parameter(torch.zeros(9))])
    assert ray.get(refs[0]).data_ptr() == target.data_ptr()
    assert target.tolist() == list(range(9))


def opened(actor):
    transports = aiordma.statistics().transports.items()
    return {name: each.connections_opened for name, each in transports if each.connections_opened}


def start_two_nodes():
    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    script = f"echo; read go; ip link set lo up; ip addr add {FAR}/24 dev far; ip link set far up"
    script += '; echo; read go; exec "$@"'
    start = Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"
    start += "--num-cpus=0", "--object-store-memory=80000000", '--resources={"far": 1}'
    command = "unshare", "-n", "sh", "-c", script, "-", *start, f"--node-ip-address={FAR}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    elsewhere = os.environ | {"XDG_CONFIG_HOME": f"{os.environ['HOME']}/far"}  # with its own secret
    far = subprocess.Popen([*command, f"--address={NEAR}:6379"], env=elsewhere, **pipes)
    far.stdout.readline()
    ip("link set lo up")
    ip(f"link add name near type veth peer name far netns {far.pid}")
    ip(f"addr add {NEAR}/24 dev near")
    ip("link set near up")
    far.stdin.write(b"\n")
    far.stdout.readline()
    head = (
        *start[:2],
        *start[3:-1],
        "--head",
        "--num-cpus=1",  # which the how-to page's actors need in order to start
        "--include-dashboard=false",
        '--resources={"near": 1}',
    )
    subprocess.run([*head, f"--node-ip-address={NEAR}"], check=True, stdout=subprocess.DEVNULL)
    far.stdin.write(b"\n")
    ray.init(f"{NEAR}:6379", _node_ip_address=NEAR)
    return far


def main():
    assert not ray.is_initialized(), "neither importing nor registering starts a cluster"
    far_node = start_two_nodes()
    aiordma.ray.register()  # again
    source, near, far = (
        Actor.options(resources={node: 0.1}).remote() for node in ("near", "near", "far")
    )

    for _ in range(3):
        check(ray.get(ref := source.make.remote()))
        ray.get(
            [actor.run.remote(lambda _, received: check(received), ref) for actor in (near, far)]
        )
    assert ray.get([actor.run.remote(opened) for actor in (near, far)]) == [{"shm": 1}, {"tcp": 1}]
    assert ray.get(source.make.remote(lambda: [torch.ones(0), 7]))[1] == 7
    with pytest.raises(Exception, match="dense tensors"):
        ray.get(source.make.remote(lambda: torch.eye(2).to_sparse()))
    print("moved")

    ref = source.weights.remote()
    ray.get(source.run.remote(lambda actor: actor.model.data.zero_().numel()))
    assert ray.get(far.run.remote(lambda _, ones: ones.sum().item(), ref)) == 1 << 20
    assert ray.get(ref).eq(1).all()
    print("kept")

    ray.get(far.run.remote(fill, source.put.remote()))
    ray.get(near.run.remote(fill, [ray.put(torch.arange(9.0), _tensor_transport="aiordma")]))
    print("filled")

    ref = source.make_watched.remote()
    assert ray.get(far.run.remote(lambda _, ones: ones.sum().item(), ref)) == 1 << 20
    assert not ray.get(source.run.remote(lambda actor: actor.freed.is_set()))
    del ref
    gc.collect()
    assert ray.get(source.run.remote(lambda actor: actor.freed.wait(30)))
    print("freed")

    ref, process = source.make.remote(), ray.get(source.run.remote(lambda _: os.getpid()))
    asyncio.run(stop_process(process))
    with pytest.raises(ray.exceptions.GetTimeoutError):
        ray.get(ref, timeout=0.2)
    waiting = far.run.remote(lambda _, received: None, ref)
    assert not ray.wait([waiting], timeout=0.2)[0]
    os.kill(process, signal.SIGKILL)
    with pytest.raises(ray.exceptions.RayError):
        ray.get(waiting, timeout=30)
    ray.get(far.run.remote(lambda _, received: check(received), near.make.remote()))
    assert far_node.poll() is None
    print("spared")

    page = (ROOT / "docs/how-to/ray.md").read_text()
    exec(re.search(r"(?ms)^```py\n(.*?)^```", page)[1], {"__name__": "__main__"})


if __name__ == "__main__":
    main()
