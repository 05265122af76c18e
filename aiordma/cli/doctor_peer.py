"""For ``aiordma doctor HOST``: the pairs of cards that work, and what each carried."""

import time
from collections.abc import Iterator

import anyio
import msgspec

import aiordma

from .._base import services
from .._base.log import size_text
from .._rdma import memlock
from .partner import Order

_TEST_BYTES = 16 << 20  # enough to be striped over every card of a NUMA node
_TEST_BYTES_IF_TIGHT = 1 << 20


class Pair(msgspec.Struct):
    here: str
    there: str
    mtu: int
    carried_bytes: int  # of the test transfer; each pair has passed a test write besides


class Reach(msgspec.Struct):
    pairs: list[Pair]  # the first carries the messages
    failed: dict[str, str]
    written_bytes: int = 0  # or 0 if the listener has no memory to offer
    gigabits_per_second: float | None = None


async def try_out(conn: aiordma.Connection, timeout: float) -> Reach:
    """Only `aiordma bench --listen` is asked for memory, since another program could misread that.

    Raises:
        TimeoutError, aiordma.Error: the transfer failed.
    """
    written, speed = 0, None
    if conn._peer_service == services.BENCH:
        with anyio.fail_after(timeout):
            written, speed = await _write_twice(conn)
    statistics = conn.statistics()
    pairs = [
        Pair(
            f"{path.device}:{path.port} ({path.address})",
            f"{path.peer_device} ({path.peer_address})",
            path.mtu,
            path.transferred_bytes,
        )
        for path in statistics.paths
    ]
    failed = {what: why for what, why in statistics.paths_declined.items() if " to " in what}
    return Reach(pairs, failed, written, speed)


async def _write_twice(conn: aiordma.Connection) -> tuple[int, float]:
    """The first write pins the memory and opens the lanes, so only the second is timed."""
    size = _TEST_BYTES_IF_TIGHT if memlock.is_tight() else _TEST_BYTES
    await conn.queue("orders", Order).send(Order("expose", size))
    remote = await conn.queue("answers", aiordma.RemoteBuffer).recv()
    with aiordma.allocate(size) as source:
        await conn.write(remote, source)
        began = time.perf_counter()
        await conn.write(remote, source)
        return 2 * size, size * 8e-9 / (time.perf_counter() - began)


def draw(reach: Reach) -> Iterator[str]:
    """A line for each pair that carried something, and one for each card's other partners."""
    yield "Pairs that passed a test write in each direction:"
    for here in sorted({pair.here for pair in reach.pairs}):
        idle = []
        for pair in (pair for pair in reach.pairs if pair.here == here):
            loads = [size_text(pair.carried_bytes)] if pair.carried_bytes else []
            loads += ["the messages"] if pair is reach.pairs[0] else []
            if loads:
                yield f"  {here} to {pair.there}: carried {' and '.join(loads)}"
            else:
                idle.append(pair.there)
        if idle:
            yield f"  {here} to {', '.join(idle)}: kept for other memory, and as a spare"
    if reach.gigabits_per_second is None:
        yield "To see what they carry, run `aiordma bench --listen 0.0.0.0` there."
    else:
        direct = sum(pair.carried_bytes for pair in reach.pairs) >= reach.written_bytes
        how = "" if direct else ", by copying: see the locked memory on both hosts"
        speed = f"{reach.gigabits_per_second:.3g} Gb/s"
        yield f"Wrote {size_text(reach.written_bytes)} at {speed}{how}."
    for what, why in reach.failed.items():
        yield f"Failed: {what}: {why}"
