"""What messages and transfers are compared with."""

import functools
import importlib.util
import socket
import sys
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from . import bulk, contenders, kv_cache, memory, pauses, shaping, startup
from .addon_comparisons import addon_comparisons
from .contenders import array_queue, queue, streams
from .engines import Engine, Work, bandwidth, mooncake, nixl
from .harness import Contender, Job, Side, flow, on_one_core, rate, round_trip
from .payloads import GIB, KIB, MIB, TENSORS, size_title
from .report import Comparison
from .verbs_floors import Port, perftest, pingpong, ucxx_on

_SIZES = 64 * KIB, 100_003, 256 * KIB, 600_011, MIB, 2 * MIB, 3_300_007, 6 * MIB, 16 * MIB, 64 * MIB


@functools.cache
def _ucxx() -> dict[str, Contender]:
    """It probes every interface it sees, so it runs only where there is none but loopback."""
    if importlib.util.find_spec("ucxx") is None or _has_routes():
        print(
            "UCXX is left out: it needs the ucxx-cu12 package, and `unshare -n`.", file=sys.stderr
        )
        return {}
    return {f"UCXX {mode}": contenders.ucxx(mode) for mode in ("polling", "blocking")}


def _has_routes() -> bool:
    with open("/proc/net/route") as table:
        return len(table.readlines()) > 1


def _peers() -> dict[str, Contender]:
    others = {"pyzmq": contenders.pyzmq, "grpc.aio": contenders.grpc_stream}
    return {"asyncio streams": streams(socket.AF_UNIX), **others, **_ucxx()}


def _iceoryx2() -> dict[str, Contender]:
    return {"iceoryx2 polled": contenders.iceoryx2} if _is_installed("iceoryx2", "iceoryx2") else {}


@functools.cache
def _is_installed(module: str, package: str) -> bool:
    if not (found := importlib.util.find_spec(module) is not None):
        print(f"{package} is left out: it is not installed.", file=sys.stderr)
    return found


def _engines(work: Work) -> dict[str, Job]:
    """Where neither of two settings is always the faster, both run."""
    found: dict[str, Engine] = {}
    if _is_installed("nixl_cu12", "nixl-cu12"):
        found["NIXL, polled"] = nixl(progress_thread=False)
        found["NIXL, progress thread"] = nixl(progress_thread=True)
    if work.route != "shm" and _is_installed("mooncake", "mooncake-transfer-engine-non-cuda"):
        found["Mooncake"] = mooncake()
        if work.route == "tcp":
            found["Mooncake, protocol 1"] = mooncake(MC_TCP_PROTO=1)
    return {name: bandwidth(engine, work) for name, engine in found.items()}


def _across_peers(size: int) -> Comparison:
    def job(contender: Contender, messages: int, nbytes: float) -> Job:
        if size >= 64 * KIB:
            return flow(contender, size, min(messages * size, nbytes))
        return rate(contender, size, min(messages, int(nbytes // size)), size / 1e9)

    # About a third of a second each.
    amounts = {"grpc.aio": (1500, 2e8), "pyzmq": (15_000, 1e9), "asyncio streams": (60_000, 4e8)}
    others = _peers() | _iceoryx2()
    peers = {name: job(peer, *amounts.get(name, (40_000, 3e9))) for name, peer in others.items()}
    ours = job(array_queue("shm") if size >= 64 * KIB else queue("shm"), 600_000, 3e9)
    return Comparison(f"shm across sizes, {size} B", "GB/s", ours, peers)


def across_sizes() -> Iterator[tuple[int, Comparison]]:
    for size in (64 << 2 * step for step in range(11)):
        yield size, _across_peers(size)


def host_comparisons(sizes: Sequence[int]) -> Iterator[Comparison]:
    """`sizes`, if there are any, replace those of the rows of arrays."""
    yield from message_comparisons()
    yield from tcp_loopback_comparisons(sizes)
    yield from capped_comparisons()
    yield from beside_bulk_comparisons()
    yield from large_message_comparisons(sizes)
    yield from memory_comparisons()
    yield from kv_cache_comparisons()
    yield from engine_comparisons()
    yield from addon_comparisons(sizes, is_isolated=not _has_routes())
    base = {"its libraries": startup.importing("anyio, msgspec, structlog")}
    yield Comparison("import", "ms", startup.importing("aiordma"), base)


def message_comparisons() -> Iterator[Comparison]:
    sleeping = round_trip(queue("shm"), 64, 20000)
    floor = {"bare eventfd": round_trip(contenders.bare_eventfd, 64, 20000)}
    yield Comparison("shm round trip, 64 B", "µs", sleeping, floor)
    polling = {name: peer for name, peer in _ucxx().items() if "polling" in name} | _iceoryx2()
    yield Comparison(
        "shm round trip with spin, 64 B",
        "µs",
        round_trip(queue("shm", spin=0.001), 64, 30000),
        {name: round_trip(peer, 64, 3000) for name, peer in polling.items()},
    )
    plain = rate(queue("shm"), 64, 1000000, 1e-3)
    peers = {n: rate(p, 64, 1500 if "grpc" in n else 30000, 1e-3) for n, p in _peers().items()}
    peers |= {name: rate(peer, 64, 100000, 1e-3) for name, peer in _iceoryx2().items()}
    yield Comparison("shm rate, 64 B", "k/s", plain, peers)
    structs = rate(queue("shm", contenders.Point), 64, 1000000, 1e-3)
    yield Comparison("shm rate, Struct", "k/s", structs, {"bytes": plain})
    crowded = round_trip(queue("shm", idle=1000), 64, 20000)
    yield Comparison("shm, 1,000 idle connections and queues", "µs", crowded, {"none": sleeping})
    yield Comparison(
        "TCP round trip, 64 B",
        "µs",
        round_trip(queue("tcp"), 64, 10000),
        {"asyncio streams": round_trip(streams(socket.AF_INET), 64, 10000)},
    )
    floor = {"round trip, 64 B": round_trip(queue("tcp"), 64, 10000)}
    yield Comparison("TCP small write, 4 KiB", "µs", memory.write_time("tcp", 4096, 10000), floor)


def tcp_loopback_comparisons(sizes: Sequence[int]) -> Iterator[Comparison]:
    for size in (MIB, 64 * MIB):
        read, write = (memory.transfer("tcp", k, size, 2 * GIB // size) for k in ("read", "write"))
        title = f"TCP on loopback, read, {size_title(size)}"
        yield Comparison(title, "GB/s", read, {"write": write})
    for size in sizes or (64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB):
        job = functools.partial(flow, size=size, total=min(GIB, 8192 * size))
        title = f"TCP on loopback, arrays, {size_title(size)}"
        floor = {"bare socket": job(contenders.bare_socket)}
        yield Comparison(title, "GB/s", job(array_queue("tcp")), floor)


def _rows(kind: str, count: int, size: int) -> Work:
    return Work("tcp", kind, size, [(row, row) for row in range(count)], 3)


def _on_link(limits: str, title: str, unit: str, ours: Job, others: dict[str, Job]) -> Comparison:
    others = {name: shaping.shaped(limits, job) for name, job in others.items()}
    return Comparison(title, unit, shaping.shaped(limits, ours), others)


def capped_comparisons() -> Iterator[Comparison]:
    """Of 128 MiB each. The ratio to one socket is the number of caps."""
    limits, title = shaping.each_flow("400mbit"), "TCP capped at 400 Mb/s a flow"
    if not shaping.is_possible(limits, title):
        return
    engines: dict[str, Engine] = {}
    if _is_installed("nixl_cu12", "nixl-cu12"):
        engines["NIXL"] = nixl(progress_thread=True, tuned=False)
    if _is_installed("mooncake", "mooncake-transfer-engine-non-cuda"):
        engines["Mooncake"] = mooncake()

    def row(name: str, mover: bulk.Mover, work: Work, peers: dict[str, Engine]) -> Comparison:
        others = {
            "one socket": bulk.rate(bulk.plain_sockets, _rows(work.kind, 1, 8 * MIB)),
            "16 sockets": bulk.rate(bulk.plain_sockets, _rows(work.kind, 16, 8 * MIB)),
        } | {peer: bulk.rate(bulk.by_engine(engine), work) for peer, engine in peers.items()}
        return _on_link(limits, f"{title}, {name}", "Mb/s", bulk.rate(mover, work), others)

    for kind in ("write", "read"):
        yield row(f"{kind}, 128 MiB", bulk.transfers(), _rows(kind, 1, 128 * MIB), engines)
        work = Work("tcp", kind, memory.PAGE, memory.scattered(8192, stride=2), 3)
        yield row(f"{kind}_pages, 8192 of 16 KiB", bulk.pages, work, engines)
    # The engines have neither messages nor weights, so they write the same arrays in one batch.
    yield row("send, 128 MiB", bulk.messages, _rows("write", 1, 128 * MIB), engines)
    yield row("weights, 128 MiB", bulk.weights, _rows("write", 16, 8 * MIB), engines)
    yield row("sends of 1 MiB from one task", bulk.messages, _rows("write", 128, MIB), {})
    yield row("writes of 1 MiB, 8 at once", bulk.transfers(8), _rows("write", 128, MIB), {})


def beside_bulk_comparisons() -> Iterator[Comparison]:
    for speed, limits, size in (
        ("1 Gb/s", shaping.whole_link("1gbit", burst="128kb", latency="2ms"), 128 * MIB),
        ("50 Mb/s", shaping.whole_link("50mbit", burst="32kb", latency="20ms"), 8 * MIB),
    ):
        title = f"TCP 64 B beside bulk at {speed}"
        if not shaping.is_possible(limits, title):
            continue
        for name, mover, work in (
            ("write", bulk.transfers(), _rows("write", 1, size)),
            ("read", bulk.transfers(), _rows("read", 1, size)),
            ("send", bulk.messages, _rows("write", 1, size)),
        ):
            ours, floor = (bulk.round_trip_beside(m, work) for m in (mover, bulk.plain_sockets))
            others = {"alone": bulk.round_trip_alone, "a socket for each": floor}
            yield _on_link(limits, f"{title}, {name}", "ms", ours, others)


def _beside_shm_peers(title: str, size: int, total: int, **options: int) -> Comparison:
    """Beside the peers that use shared memory. `across_sizes` shows the others to be far behind."""
    job = functools.partial(flow, size=size, total=min(total, 8192 * size), **options)
    peers = {name: job(peer) for name, peer in (_ucxx() | _iceoryx2()).items()}
    return Comparison(f"{title}, {size_title(size)}", "GB/s", job(array_queue("shm")), peers)


def large_message_comparisons(sizes: Sequence[int]) -> Iterator[Comparison]:
    for size in sizes or _SIZES:
        yield _beside_shm_peers("shm arrays on two cores", size, 2 * GIB)
    for size in sizes or (256 * KIB, MIB, 16 * MIB):
        yield _beside_shm_peers("shm arrays never reused", size, GIB // 2, rotation=0)
    for size in sizes or (MIB, 16 * MIB):
        title, unit, ours, peers = _beside_shm_peers("shm arrays on one core", size, GIB)
        # UCXX's polling would spin through the other process's turns.
        peers = {name: on_one_core(job) for name, job in peers.items() if name != "UCXX polling"}
        yield Comparison(title, unit, on_one_core(ours), peers)
    for size in sizes or [8 * MIB]:
        ours, whole = (flow(array_queue("shm", k), size, 2 * GIB, k) for k in ("dict", "numpy"))
        title = f"shm dict of {TENSORS} tensors, {size_title(size)}"
        yield Comparison(title, "GB/s", ours, {"one array": whole})
    for into in (False, True):
        run = functools.partial(pauses.state_dict, into=into)
        title = f"150 MiB of tensors after a pause{', with into' * into}"
        yield Comparison(title, "ms", run(pause=pauses.PAUSE), {"back to back": run(pause=0)})


def memory_comparisons() -> Iterator[Comparison]:
    floor = {"memcpy": memory.memcpy(64 * MIB, 20)}
    write = memory.transfer("shm", "write", 64 * MIB, 20)
    yield Comparison("shm write, 64 MiB", "GB/s", write, floor)
    pages = memory.write_pages("shm", memory.scattered(4096), 20, median)
    yield Comparison("shm write_pages, 4096 of 16 KiB", "GB/s", pages, floor)
    pages = memory.write_pages("tcp", memory.scattered(4096), 10, fmean)
    whole = {"one write": memory.transfer("tcp", "write", 64 * MIB, 10)}
    yield Comparison("TCP write_pages, 4096 of 16 KiB", "GB/s", pages, whole)
    yield Comparison(
        "TCP extra memory, 1 GiB",
        "MiB",
        memory.extra_memory("tcp", 1024 * MIB),
        {"64 MiB": memory.extra_memory("tcp", 64 * MIB)},
    )
    yield from _constant_costs("shm", 2000)
    yield Comparison("TCP idle", "wake-ups", memory.idle("tcp", "wakeups"), {})


def kv_cache_comparisons() -> Iterator[Comparison]:
    for transport, count in ("shm", 30), ("tcp", 8):
        run = functools.partial(kv_cache.requests, transport, count=count)
        title = f"KV cache on {transport}, {kv_cache.REQUESTS} requests"
        others = {"one slab": run("slab"), "the list, registered": run("registered")}
        yield Comparison(f"{title}, a list of {kv_cache.LAYERS} tensors", "ms", run("list"), others)


def engine_comparisons() -> Iterator[Comparison]:
    if _has_routes():  # they listen on every interface
        print("NIXL and Mooncake are left out: they need `unshare -n`.", file=sys.stderr)
        return
    for transport, scale in ("shm", 4), ("tcp", 1):
        title = f"engines on {transport}"
        for kind in ("write", "read"):
            for mib, batch, in_flight in (1, 16, 4), (64, 1, 1):
                work = Work(
                    transport, kind, mib * MIB, [(0, 0)] * batch, 512 * scale // (mib * batch)
                )
                ours = memory.transfer(transport, kind, work.size, work.total, in_flight)
                yield Comparison(f"{title}, {kind}, {mib} MiB", "GB/s", ours, _engines(work))
        work = Work(transport, "write", memory.PAGE, memory.scattered(4096, stride=2), 4 * scale)
        ours = memory.write_pages(transport, work.pairs, work.count, fmean)
        yield Comparison(f"{title}, pages, 4096 of 16 KiB", "GB/s", ours, _engines(work))
    for kind in ("write", "read"):
        work = Work("shm", kind, 64 * MIB, [(0, 0)], 32)
        ours = memory.between_ordinary_arrays(kind, work.size, work.count)
        yield Comparison(f"engines on shm, ordinary arrays, {kind}", "GB/s", ours, _engines(work))
    work = Work("tcp", "write", 4096, [(0, 0)], 3000)
    peers = {name: _time_each(job, work.size) for name, job in _engines(work).items()}
    ours = _time_each(memory.transfer("tcp", "write", work.size, work.count), work.size)
    yield Comparison("engines on tcp, write, 4 KiB", "µs", ours, peers)


def _time_each(job: Job, size: int) -> Job:
    """Microseconds for `size` bytes, from a job that gives GB/s."""

    async def timed(side: Side) -> float:
        return size / 1e3 / (await job(side) or 1)

    return timed


def verbs_comparisons(
    port: Port, sizes: Sequence[int], ucx_folder: str | None
) -> Iterator[Comparison]:
    ours = round_trip(queue("verbs"), 64, 1000, fmean)  # the floor reports only a mean
    floor = {"ibv_rc_pingpong -e": pingpong(port, 64, 1000)}
    yield Comparison("verbs round trip, 64 B", "µs", ours, floor)
    for kind in ("write", "read"):
        work = Work(port, kind, MIB, [(0, 0)] * 8, 4)
        ours = memory.transfer("verbs", kind, MIB, work.total, in_flight=4)
        yield _beside_perftest(f"verbs {kind}, 1 MiB", ours, port, work)
    work = Work(port, "write", memory.PAGE, memory.scattered(512, stride=2), 4)
    ours = memory.write_pages("verbs", work.pairs, work.count, fmean)
    yield _beside_perftest("verbs pages, 512 of 16 KiB", ours, port, work)
    yield from _constant_costs("verbs", 200)
    yield Comparison("verbs idle, pinned", "KiB", memory.idle("verbs", "pinned"), {})
    peers = ucxx_on(port, ucx_folder) if ucx_folder else {}  # last, as NIXL has a UCX of its own
    for size in sizes or (64 * KIB, 256 * KIB, MIB, 4 * MIB):
        # Soft-RoCE is too slow for a cache to matter, or for going round more.
        total = min(24 * MIB, 192 * size)
        job = functools.partial(flow, size=size, total=total, rotation=total // 3)
        others = {"ib_write_bw": perftest(port, "write", size, max(5, total // size))}
        others |= {name: job(peer) for name, peer in peers.items()}
        title = f"verbs messages, {size_title(size)}"
        yield Comparison(title, "GB/s", job(array_queue("verbs")), others)


def _beside_perftest(title: str, ours: Job, port: Port, work: Work) -> Comparison:
    floor = {f"ib_{work.kind}_bw": perftest(port, work.kind, work.size, work.total)}
    return Comparison(title, "GB/s", ours, floor | _engines(work))


def _constant_costs(transport: str, count: int) -> Iterator[Comparison]:
    yield Comparison(
        f"{transport} expose and revoke, 1 GiB",
        "µs",
        memory.expose_and_revoke(transport, 1024 * MIB, count),
        {"1 MiB": memory.expose_and_revoke(transport, MIB, count)},
    )
    yield Comparison(f"{transport} idle", "wake-ups", memory.idle(transport, "wakeups"), {})
