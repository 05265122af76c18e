"""``aiordma bench``: measure round trip, rate and bandwidth, to another host or process."""

import json
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

import click
import msgspec

import aiordma

from .._base.config import BYTE_UNITS, quantity
from . import host
from .bench_report import report
from .common import load_config, loop_name, run, transport_option, where
from .measure import Meter
from .partner import MAX_SIZE, follow_orders, local_partner

_STEPS = "checking", "round trip", "rate", "send", "write", "read"
_MOST_PAGES = 1 << 16


class _Sizes(NamedTuple):
    small: int
    large: int
    page: int


def _gpu(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not (number := text.strip().lower().removeprefix("cuda:")).isdecimal():
        raise click.BadParameter(f"{text!r} is not the number of a GPU, such as 0")
    try:
        host.check_gpu(int(number))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return int(number)


def _size(context: click.Context, parameter: click.Parameter, text: str) -> int:
    try:
        size = int(quantity(text, BYTE_UNITS))
    except (ValueError, KeyError):
        size = 0
    if not 0 < size <= MAX_SIZE:
        raise click.BadParameter(f"{text!r} is not a size from 1 byte to 1GiB, such as 64 or 16MiB")
    return size


_size_option = partial(click.option, callback=_size, metavar="SIZE", show_default=True)


@click.command()
@click.argument("address", required=False)
@click.option("--listen", is_flag=True, help="Be the far end, on ADDRESS or else 127.0.0.1.")
@transport_option
@_size_option("--small", default="64", help="For round trip and rate.")
@_size_option("--large", default="16MiB", help="For bandwidth.")
@_size_option("--page", default="16KiB", help="For scattered pages, which add up to --large.")
@click.option("--gpu", callback=_gpu, metavar="NUMBER", help="Keep this end's large data there.")
@click.option(
    "--seconds",
    default=1.0,
    type=click.FloatRange(0.001, 3600),
    metavar="SECONDS",
    show_default=True,
    help="How long to measure each figure.",
)
@click.option("--spin", metavar="SECONDS", help="Poll this long before sleeping.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def bench(
    address: str | None,
    listen: bool,
    transport: str | None,
    small: int,
    large: int,
    page: int,
    gpu: int | None,
    seconds: float,
    spin: str | None,
    as_json: bool,
) -> None:
    """Measure round trip, rate, bandwidth and scattered pages, and print Markdown tables.

    ADDRESS is HOST[:PORT], and the port defaults to 7471. Without it, the far end is a second
    local process. On verbs, where both hosts have perftest, its figures for the same path are
    shown too. Between two hosts, give both one secret (see `aiordma secret`), and run:

    \b
      node1$ aiordma bench --listen 0.0.0.0
      node2$ aiordma bench node1

    For GPU to GPU, add --gpu to both. A local far end takes the same GPU.
    """
    config = load_config(transports=transport, spin=spin)
    if listen:
        return run(_listen(address or "127.0.0.1", config, gpu))
    results = run(_measure(address, config, _Sizes(small, large, min(page, large)), seconds, gpu))
    click.echo(json.dumps(results, indent=2) if as_json else report(results))


async def _perftest(meter: Meter, ours: dict[str, Any]) -> dict[str, float]:
    small, large, figures = ours["small_bytes"], ours["large_bytes"], {}
    if one_way := await meter.beside("ib_write_lat", small, 1e6 / ours["round_trip_us"]):
        figures["round_trip_us"] = 2 * one_way
    for program in ("ib_write_bw", "ib_read_bw"):
        key = f"{program.split('_')[1]}_mb_per_second"
        if gigabits := await meter.beside(program, large, ours[key] * 1e6 / large):
            figures[key] = gigabits * 125
    return figures


async def _listen(address: str, config: aiordma.Config, gpu: int | None) -> None:
    async with aiordma.serve(partial(follow_orders, gpu=gpu), address, config=config) as server:
        click.echo(f"Listening on {where(address, server.port)}. Ctrl-C ends it.")
        await server.serve_forever()


async def _measure(
    address: str | None, config: aiordma.Config, sizes: _Sizes, seconds: float, gpu: int | None
) -> dict[str, Any]:
    small, large, page = sizes
    pages = min(large // page, _MOST_PAGES)
    async with AsyncExitStack() as stack:
        if address is None:
            conn, _ = await stack.enter_async_context(local_partner(config, gpu))
        else:
            conn = await stack.enter_async_context(aiordma.connect(address, config=config))
        meter = Meter(conn, seconds, gpu)
        there = await meter.expect_partner(config.connect_timeout)
        _progress("checking")
        await meter.check([small, large])
        await meter.check_transfers(pages, page)
        results: dict[str, Any] = {
            "transport": conn.transport,
            "declined": dict(conn.declined),
            "loop": loop_name(),
            "peer": address or "a local process",
            "here": msgspec.to_builtins(host.describe(conn, gpu)),
            "there": msgspec.to_builtins(there),
            "small_bytes": small,
            "large_bytes": large,
            "page_bytes": page,
            "pages": pages,
        }
        _progress("round trip")
        results["round_trip_us"], results["round_trip_p99_us"] = await meter.round_trip(small)
        _progress("rate")
        results["messages_per_second"] = await meter.rate(small)
        _progress("send")
        results["send_mb_per_second"] = await meter.rate(large) * large / 1e6
        for kind in ("write", "read"):
            _progress(kind)
            results[f"{kind}_mb_per_second"] = await meter.transfers(large, kind) * large / 1e6
            per_second = await meter.paged_transfers(pages, page, kind)
            results[f"{kind}_pages_mb_per_second"] = per_second * pages * page / 1e6
        results["gpu_path"] = conn.statistics().gpu_path
        results["perftest"] = await _perftest(meter, results)
    return results


def _progress(step: str) -> None:
    click.echo(f"[{_STEPS.index(step) + 1}/{len(_STEPS)}] {step}", err=True)
