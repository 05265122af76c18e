"""Run the comparisons in interleaved rounds, and print medians, ratios and targets."""

import argparse
import importlib.util
import socket
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from . import calls, contenders, dask_cluster, memory, objects, stages, startup
from .contenders import queue, streams
from .harness import LOOPS, Contender, Job, rate, round_trip, run_pair

MIB = 1 << 20


class Comparison(NamedTuple):
    title: str
    unit: str
    ours: Job
    others: dict[str, Job]
    target: str = ""  # of ours to the best of the others, such as "<= 1.25"


def _ucxx() -> dict[str, Contender]:
    """It probes every interface it sees, so it runs only where there is none but loopback."""
    if importlib.util.find_spec("ucxx") is None or _has_routes():
        print("UCXX is left out: it needs the ucxx-cu12 package, and `unshare -n`.")
        return {}
    return {f"UCXX {mode}": contenders.ucxx(mode) for mode in ("polling", "blocking")}


def _has_routes() -> bool:
    with open("/proc/net/route") as table:
        return len(table.readlines()) > 1


def host_comparisons() -> Iterator[Comparison]:
    ucxx = _ucxx()
    peers = {"Unix streams": streams(socket.AF_UNIX), "pyzmq": contenders.pyzmq, **ucxx}
    yield Comparison(
        "shm round trip, 64 B",
        "µs",
        round_trip(queue("shm"), 64, 10000),
        {"bare eventfd": round_trip(contenders.bare_eventfd, 64, 10000)},
        "<= 1.25",
    )
    yield Comparison(
        "shm round trip with spin, 64 B",
        "µs",
        round_trip(queue("shm", spin=0.001), 64, 30000),
        {name: round_trip(peer, 64, 3000) for name, peer in ucxx.items()},
    )
    yield Comparison(
        "shm rate, 64 B",
        "k/s",
        rate(queue("shm"), 64, 500000, 1e-3),
        {name: rate(peer, 64, 30000, 1e-3) for name, peer in peers.items()},
        ">= 3",
    )
    yield Comparison(
        "TCP round trip, 64 B",
        "µs",
        round_trip(queue("tcp"), 64, 5000),
        {"asyncio streams": round_trip(streams(socket.AF_INET), 64, 5000)},
        "<= 1.2",
    )
    large = 16 * MIB, 60, 16 * MIB / 1e9
    yield Comparison(
        "shm, 16 MiB arrays",
        "GB/s",
        rate(queue("shm", arrays=True), *large),
        {name: rate(peer, *large) for name, peer in ucxx.items()},
        ">= 1",
    )
    yield Comparison(
        "TCP, 16 MiB arrays",
        "GB/s",
        rate(queue("tcp", arrays=True), *large),
        {"bare socket": rate(contenders.bare_socket, *large)},
        ">= 0.9",
    )
    floor = {"memcpy": memory.memcpy(64 * MIB, 20)}
    write = memory.transfer("shm", "write", 64 * MIB, 20)
    yield Comparison("shm write, 64 MiB", "GB/s", write, floor, ">= 0.9")
    pages = memory.scattered_pages(4096)
    yield Comparison("shm write_pages, 4096 of 16 KiB", "GB/s", pages, floor, ">= 0.8")
    yield Comparison(
        "TCP extra memory, 1 GiB",
        "MiB",
        memory.extra_memory("tcp", 1024 * MIB),
        {"64 MiB": memory.extra_memory("tcp", 64 * MIB)},
    )
    yield from _constant_costs("shm", 2000)
    yield from rpc_comparisons()
    yield from object_comparisons()
    yield from pipeline_comparisons()
    yield from dask_comparisons() if not _has_routes() else ()
    base = {"its libraries": startup.importing("anyio, msgspec, structlog")}
    yield Comparison("import", "ms", startup.importing("aiordma"), base, "<= 1.5")
    yield Comparison("TCP idle", "wake-ups", memory.idle("tcp", "wakeups"), {})


def rpc_comparisons() -> Iterator[Comparison]:
    ours, grpc = calls.aiordma_rpc, calls.grpc_aio
    yield Comparison(
        "RPC rate, 64 in flight",
        "k/s",
        calls.rate(ours, 64, 100000, 64, 1e-3),
        {"grpc.aio": calls.rate(grpc, 64, 10000, 64, 1e-3)},
        ">= 10",
    )
    yield Comparison(
        "RPC round trip",
        "µs",
        calls.round_trip(ours, 5000),
        {"grpc.aio": calls.round_trip(grpc, 2000)},
        "<= 0.25",
    )
    tensors = MIB, 1000, 4, 2 * MIB / 1e9
    yield Comparison(
        "RPC, 1 MiB tensors each way",
        "GB/s",
        calls.rate(ours, *tensors),
        {"grpc.aio": calls.rate(grpc, *tensors)},
        ">= 3",
    )
    yield Comparison("RPC memory growth, a million calls", "KiB", calls.growth(10**6), {})


def object_comparisons() -> Iterator[Comparison]:
    size = 1024 * MIB
    in_memory, on_disk = objects.get(size, from_disk=False), objects.get(size, from_disk=True)
    floor = {"memcpy": memory.memcpy(size, 5)}
    yield Comparison("objects, MemoryStore", "GB/s", in_memory, floor, ">= 0.8")
    floor = {"readinto": objects.readinto(size)}
    yield Comparison("objects, DirectoryStore", "GB/s", on_disk, floor, ">= 0.8")
    peer = {"nginx, aiohttp": objects.nginx(size)}
    yield Comparison("objects, DirectoryStore beside HTTP", "GB/s", on_disk, peer, ">= 2")
    smaller = {"400 MiB": objects.server_memory(400 * MIB)}
    yield Comparison(
        "objects, server's memory, 4 GiB", "MiB", objects.server_memory(4 * size), smaller
    )


def pipeline_comparisons() -> Iterator[Comparison]:
    whole = {"unsplit": stages.token_time(split=False)}
    yield Comparison("pipeline, a token", "ms", stages.token_time(split=True), whole, "<= 1.1")
    ours, whole = stages.generation(4, split=True), {"unsplit": stages.generation(4, split=False)}
    yield Comparison("pipeline, four in flight", "tokens/s", ours, whole, ">= 1.6")
    gloo = {"gloo": round_trip(stages.gloo, 768, 3000)}
    yield Comparison("pipeline hop and back", "µs", stages.through_a_stage(3000), gloo, "<= 1")


def dask_comparisons() -> Iterator[Comparison]:
    for title, work, target in [
        ("Dask, 1 GiB of arrays", "move_arrays", "<= 0.667"),
        ("Dask, 10,000 tiny tasks", "tiny_tasks", "<= 1"),
    ]:
        ours, tcp = (dask_cluster.on_cluster(work, scheme) for scheme in ("aiordma", "tcp"))
        yield Comparison(title, "s", ours, {"tcp://": tcp}, target)


def verbs_comparisons() -> Iterator[Comparison]:
    from . import verbs_floors

    yield Comparison(
        "verbs round trip, 64 B",
        "µs",
        round_trip(queue("verbs"), 64, 600),
        {"bare loop": round_trip(verbs_floors.bare_loop, 64, 600)},
        "<= 1.5",
    )
    for kind in ("write", "read"):
        yield Comparison(
            f"verbs {kind}, 1 MiB",
            "GB/s",
            memory.transfer("verbs", kind, MIB, 48, in_flight=4),
            {f"ib_{kind}_bw": verbs_floors.perftest(f"ib_{kind}_bw", MIB, 48)},
            ">= 0.9",
        )
    yield from _constant_costs("verbs", 200)
    yield Comparison("verbs idle, pinned", "KiB", memory.idle("verbs", "pinned"), {})


def _constant_costs(transport: str, count: int) -> Iterator[Comparison]:
    yield Comparison(
        f"{transport} expose and revoke, 1 GiB",
        "µs",
        memory.expose_and_revoke(transport, 1024 * MIB, count),
        {"1 MiB": memory.expose_and_revoke(transport, MIB, count)},
    )
    yield Comparison(f"{transport} idle", "wake-ups", memory.idle(transport, "wakeups"), {})


def report(comparison: Comparison, loop: str, rounds: int) -> None:
    title, unit, ours, others, target = comparison
    jobs = {"aiordma": ours} | ({} if loop == "trio" else others)  # the others need asyncio
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds if others else 1):
        for name, job in jobs.items():
            samples[name].append(run_pair(job, loop))
    own, *rest = (statistics.median(values) for values in samples.values())
    verdict = ""
    if best := (max if unit.endswith("/s") else min)(rest, default=0):
        verdict = f": ratio {own / best:.2f}"
        if target:
            bound = float(target[2:])
            met = own / best <= bound if target.startswith("<") else own / best >= bound
            verdict += f", target {target} {'met' if met else 'MISSED'}"
    print(f"{title}, {loop}{verdict}")
    for name, values in samples.items():
        spread = f"({min(values):.4g} to {max(values):.4g})"
        print(f"    {name:16}{statistics.median(values):10.4g} {unit:8} {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the titles that contain any of these")
    parser.add_argument("--verbs", action="store_true", help="the comparisons that need a device")
    parser.add_argument("--loop", choices=LOOPS, default="uvloop")
    parser.add_argument("--rounds", type=int, help="5, or 3 with --verbs")
    args = parser.parse_args()
    for comparison in verbs_comparisons() if args.verbs else host_comparisons():
        if not args.only or any(word in comparison.title for word in args.only):
            report(comparison, args.loop, args.rounds or (3 if args.verbs else 5))


main()
