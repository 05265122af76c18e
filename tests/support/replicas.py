"""Trainers and replicas that need processes of their own. `python -m` runs one by name."""

import copy
import os
import sys

import anyio
import numpy as np

import aiordma
from aiordma import sync
from aiordma.weights import _download, _plan

from . import fabric
from .helpers import KIB, noise
from .seccomp import deny_system_call

CHUNKS = 12


def model(version):
    return {"w": np.frombuffer(noise(CHUNKS * 32 * KIB, version), "u1")}


def without_memfds():
    deny_system_call("memfd_create")
    with (
        sync.Publisher(port=0) as publisher,
        sync.Subscriber(f"127.0.0.1:{publisher.port}") as replica,
    ):
        for version in (1, 2, 3):
            publisher.publish(model(version), version)
            np.testing.assert_equal(replica.fetch(), (version, model(version)))


def trainer():
    with sync.Publisher(port=0) as publisher:
        publisher.publish(model(1), 1)
        print(f"at 127.0.0.1:{publisher.port}", flush=True)
        sys.stdin.read()


def stuck_half_way(address):
    """It relays its first chunks, and says so. It reads the rest once it is told to."""
    original, told = _download.Download._read_chunk, None

    async def read_chunk(self, index, *rest):
        nonlocal told
        if index == CHUNKS // 2 and told is None:
            print("stuck", flush=True)
            told = await anyio.to_thread.run_sync(input)
        await original(self, index, *rest)

    _plan.chunk_bytes = lambda transport, total: 32 * KIB
    _download.Download._read_chunk = read_chunk
    with sync.Subscriber(address) as subscriber:
        version = subscriber.update(state := {"w": np.zeros_like(model(0)["w"])})
    print(version, np.array_equal(state["w"], model(version)["w"]), flush=True)


def _group(folder, rank, size):
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}", rank=rank, world_size=size)
    layers = torch.nn.Linear(7, 11), torch.nn.Linear(11, 5), torch.nn.Linear(5, 1)
    return torch.nn.Sequential(*layers), torch.distributed.init_device_mesh("cpu", (size,))


def _fsdp(folder, rank, addresses):
    from torch.distributed.fsdp import fully_shard

    net, mesh = _group(f"{folder}/trainers", rank, 2)
    with sync.Publisher(port=0) as publisher:
        publisher.publish(fully_shard(net, mesh=mesh), 1)
        addresses.put(f"127.0.0.1:{publisher.port}")
        addresses.join()


def _tensor_parallel(folder, rank, addresses):
    import torch
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
    from torch.distributed.tensor.parallel import parallelize_module as parallelize

    net, mesh = _group(f"{folder}/replicas", rank, 3)
    wanted = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    state = parallelize(net, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()}).state_dict()
    shards = [getattr(tensor, "_local_tensor", tensor).zero_() for tensor in state.values()]
    with sync.Subscriber(addresses) as subscriber:
        assert subscriber.update(net) == 1
        links = subscriber._inner._publishers.links
        read = sum(link.contact.conn.statistics().bytes_read for link in links)
        assert read <= sum(shard.nbytes for shard in shards)
        torch.testing.assert_close(subscriber.fetch(version=1)[1], wanted, rtol=0, atol=0)
        for got in (state, subscriber.fetch(state, version=1)[1]):
            whole = {name: getattr(t, "full_tensor", t.clone)() for name, t in got.items()}
            torch.testing.assert_close(whole, wanted, rtol=0, atol=0)
    torch.distributed.barrier()


def resharding(folder):
    """FSDP2 on two ranks to tensor parallelism on three. All are forked, to import torch once."""
    import multiprocessing

    import torch.distributed.fsdp
    import torch.distributed.tensor.parallel  # noqa: F401

    def start(target, *arguments):
        (process := context.Process(target=target, args=arguments, daemon=True)).start()
        return process

    context = multiprocessing.get_context("fork")
    queue = context.JoinableQueue()
    trainers = [start(_fsdp, folder, rank, queue) for rank in range(2)]
    addresses = [queue.get(timeout=600) for _ in trainers]
    for replica in [start(_tensor_parallel, folder, rank, addresses) for rank in range(3)]:
        replica.join()
        assert replica.exitcode == 0


def _on_a_square_mesh(folder, rank, addresses, barrier):
    import pytest
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
    from torch.distributed.tensor.parallel import parallelize_module as parallelize
    from torch.distributed.tensor.placement_types import _StridedShard

    net, _ = _group(f"{folder}/ranks", rank, 4)
    whole, x = copy.deepcopy(net), torch.ones(2, 7)
    mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize(net, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    with sync.Publisher(port=0) as publisher:
        addresses[rank] = publisher.port
        publisher.publish(fully_shard(net, mesh=mesh["dp"]), 1)
        strided = distribute_tensor(torch.arange(8), mesh, [Shard(0), _StridedShard(0, sf=2)])
        with pytest.raises(aiordma.AccessError, match="not one block"):
            publisher.publish({"w": strided}, 2)
        barrier.wait()
        with sync.Subscriber([f"127.0.0.1:{port}" for port in addresses]) as subscriber:
            for wrap in (torch.nn.parallel.DistributedDataParallel, fully_shard):
                served = copy.deepcopy(whole)
                for parameter in served.parameters():
                    parameter.detach().zero_()
                served = torch.compile(wrap(served), backend="eager")
                with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                    served(x)  # FSDP now holds the old weights, gathered
                    subscriber.update(served, version=1)
                    torch.testing.assert_close(served(x), whole(x))
        barrier.wait()


def wrapped(folder):
    """FSDP2 over tensor parallelism, to replicas that are compiled over DDP and over FSDP2."""
    import multiprocessing

    import torch._dynamo
    import torch.distributed.fsdp
    import torch.distributed.tensor.parallel  # noqa: F401

    context = multiprocessing.get_context("fork")
    shared = context.Array("i", 4), context.Barrier(4, timeout=120)
    ranks = [
        context.Process(target=_on_a_square_mesh, args=(folder, rank, *shared), daemon=True)
        for rank in range(4)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0


if __name__ == "__main__":
    fabric.install_from_environment()
    globals()[sys.argv[1]](*sys.argv[2:])
