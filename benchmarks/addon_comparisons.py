"""What the modules that are built on the core are compared with."""

from collections.abc import Iterator, Sequence

from . import (
    blocking,
    calls,
    dask_cluster,
    files,
    memory,
    objects,
    ray_actors,
    stages,
    streaming,
    weights,
)
from .contenders import array_queue
from .harness import flow, round_trip
from .payloads import GIB, KIB, MIB, size_title
from .report import Comparison


def addon_comparisons(sizes: Sequence[int], *, is_isolated: bool) -> Iterator[Comparison]:
    """Frameworks and new network devices need a namespace with no route out."""
    yield from blocking_comparisons(sizes)
    yield from rpc_comparisons()
    yield from stream_comparisons()
    yield from object_comparisons()
    yield from file_comparisons()
    yield from pipeline_comparisons()
    if is_isolated:
        yield from weight_comparisons()
        yield from dask_comparisons()
        others = {"object store": ray_actors.transfer("store"), "gloo": ray_actors.transfer("gloo")}
        yield Comparison("Ray, 64 MiB into a tensor", "ms", ray_actors.transfer("aiordma"), others)


def blocking_comparisons(sizes: Sequence[int]) -> Iterator[Comparison]:
    peers = {
        "pyzmq": round_trip(blocking.pyzmq, 64, 5000),
        "gloo": round_trip(stages.gloo, 16, 5000),
    }
    yield Comparison("blocking round trip, 64 B", "µs", round_trip(blocking.queue, 64, 5000), peers)
    awaited = {"async": memory.transfer("shm", "write", 16 * MIB, 200)}
    yield Comparison("blocking write, 16 MiB", "GB/s", blocking.write(16 * MIB, 200), awaited)
    for size in sizes or (256 * KIB, MIB, 4 * MIB, 16 * MIB):
        ours, awaited = (flow(each, size, GIB) for each in (blocking.queue, array_queue("shm")))
        yield Comparison(f"blocking messages, {size_title(size)}", "GB/s", ours, {"async": awaited})


def stream_comparisons() -> Iterator[Comparison]:
    ours, grpc = streaming.aiordma_rpc, streaming.grpc_aio
    for streams, items, fewer in (1, 500_000, 20_000), (1000, 500, 50):
        peer = {"grpc.aio": streaming.rate(grpc, streams, fewer)}
        title = f"streams, {streams:,} at once"
        yield Comparison(f"{title}, items", "k/s", streaming.rate(ours, streams, items), peer)
        peer = {"grpc.aio": streaming.call_beside(grpc, streams)}
        yield Comparison(f"{title}, a call", "µs", streaming.call_beside(ours, streams), peer)
    yield Comparison("streams, a stopped reader", "KiB", streaming.growth(overloaded=False), {})
    yield Comparison("RPC, ten times max_calls", "KiB", streaming.growth(overloaded=True), {})
    yield Comparison("RPC, after a worker's restart", "ms", streaming.after_restart, {})


def file_comparisons() -> Iterator[Comparison]:
    for count, clients in (1, ["aiohttp", "http.client"]), (64, ["aiohttp"]):
        peers = {f"nginx, {client}": files.short_gets(client, count) for client in clients}
        ours = files.short_gets("aiordma", count)
        yield Comparison(f"files, gets of 64 KiB, {count} at once", "k/s", ours, peers)
    local = {"local file": files.torch_load(is_local=True)}
    yield Comparison("files, torch.load of 1 GiB", "s", files.torch_load(is_local=False), local)
    local = {"cp -r": files.copy_folder(by_cp=True)}
    yield Comparison("files, get -r of 2,000", "s", files.copy_folder(by_cp=False), local)
    fewer = {"25,000": files.scan_memory(25_000)}
    yield Comparison("files, memory to scan 100,000", "MiB", files.scan_memory(100_000), fewer)


def weight_comparisons() -> Iterator[Comparison]:
    ours, gloo = (weights.seconds(kind, 2, 512, "shm") for kind in ("aiordma", "gloo"))
    yield Comparison("weights, one host, two replicas", "s", ours, {"gloo": gloo})
    ours, gloo = (weights.seconds(kind, 8, 48, "links") for kind in ("aiordma", "gloo"))
    others = {"one replica": weights.seconds("aiordma", 1, 48, "links"), "gloo": gloo}
    yield Comparison("weights, slow links, eight replicas", "s", ours, others)
    yield Comparison("weights, sent to eight replicas", "copies", weights.copies_sent(8, 48), {})
    yield Comparison("weights, received by a shard", "shards", weights.shards_received(2, 48), {})
    yield Comparison("weights, the publisher's memory", "models", weights.snapshots_held(512), {})
    smaller = {"128 MiB": weights.update_growth(128)}
    yield Comparison("weights, memory to update 1 GiB", "MiB", weights.update_growth(1024), smaller)


def rpc_comparisons() -> Iterator[Comparison]:
    ours, grpc = calls.aiordma_rpc, calls.grpc_aio
    yield Comparison(
        "RPC rate, 64 in flight",
        "k/s",
        calls.rate(ours, 64, 100000, 64, 1e-3),
        {"grpc.aio": calls.rate(grpc, 64, 10000, 64, 1e-3)},
    )
    yield Comparison(
        "RPC round trip",
        "µs",
        calls.round_trip(ours, 5000),
        {"grpc.aio": calls.round_trip(grpc, 2000)},
    )
    tensors = MIB, 1000, 4, 2 * MIB / 1e9
    yield Comparison(
        "RPC, 1 MiB tensors each way",
        "GB/s",
        calls.rate(ours, *tensors),
        {"grpc.aio": calls.rate(grpc, *tensors)},
    )
    yield Comparison("RPC memory growth, a million calls", "KiB", calls.growth(10**6), {})


def object_comparisons() -> Iterator[Comparison]:
    size = 1024 * MIB
    in_memory, on_disk = objects.get(size, from_disk=False), objects.get(size, from_disk=True)
    floor = {"memcpy": memory.memcpy(size, 5)}
    yield Comparison("objects, MemoryStore", "GB/s", in_memory, floor)
    floor = {"readinto": objects.readinto(size)}
    yield Comparison("objects, DirectoryStore", "GB/s", on_disk, floor)
    peer = {"nginx, aiohttp": objects.nginx(size)}
    yield Comparison("objects, DirectoryStore beside HTTP", "GB/s", on_disk, peer)
    smaller = {"400 MiB": objects.server_memory(400 * MIB)}
    yield Comparison(
        "objects, server's memory, 4 GiB", "MiB", objects.server_memory(4 * size), smaller
    )


def pipeline_comparisons() -> Iterator[Comparison]:
    whole = {"unsplit": stages.token_time(split=False)}
    yield Comparison("pipeline, a token", "ms", stages.token_time(split=True), whole)
    ours, whole = stages.generation(4, split=True), {"unsplit": stages.generation(4, split=False)}
    yield Comparison("pipeline, four in flight", "tokens/s", ours, whole)
    gloo = {"gloo": round_trip(stages.gloo, 768, 3000)}
    yield Comparison("pipeline hop and back", "µs", stages.through_a_stage(3000), gloo)


def dask_comparisons() -> Iterator[Comparison]:
    for title, work in ("1 GiB of arrays", "move_arrays"), ("10,000 tiny tasks", "tiny_tasks"):
        ours, tcp = (dask_cluster.on_cluster(work, scheme) for scheme in ("aiordma", "tcp"))
        yield Comparison(f"Dask, {title}", "s", ours, {"tcp://": tcp})
