"""``aiordma bench``: measure round trip, rate and bandwidth, to another host or process."""

import json
import sys
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import click

import aiordma

from .._base.config import BYTE_UNITS, quantity
from .._base.log import size_text
from .common import load_config, loop_name, run, transport_option, where
from .measure import Meter
from .partner import MAX_SIZE, follow_orders, local_partner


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
    seconds: float,
    spin: str | None,
    as_json: bool,
) -> None:
    """Measure round trip, rate and bandwidth.

    ADDRESS is HOST[:PORT], and the port defaults to 7471. Without it, the far end is a second
    local process. On verbs, where both hosts have perftest, its figures for the same path are
    shown too. Between two hosts, set AIORDMA_SECRET on both, and run:

    \b
      node1$ aiordma bench --listen 0.0.0.0
      node2$ aiordma bench node1
    """
    config = load_config(transports=transport, spin=spin)
    if listen:
        return run(_listen(address or "127.0.0.1", config))
    results = run(_measure(address, config, small, large, seconds))
    click.echo(json.dumps(results, indent=2) if as_json else _table(results))


def _table(results: dict[str, Any]) -> str:
    small, large = (size_text(results[f"{size}_bytes"]) for size in ("small", "large"))
    rows = [
        (f"Round trip, {small}", "round_trip_us", "µs"),
        ("  99th percentile", "round_trip_p99_us", "µs"),
        (f"Rate, {small}", "messages_per_second", "messages/s"),
        *(
            (f"{kind}, {large}", f"{kind}_mb_per_second", "MB/s")
            for kind in ("send", "write", "read")
        ),
    ]
    lines = ["{transport} on {loop}, to {peer}".format(**results)]
    lines += (f"  Not {name}: {reason}" for name, reason in results["declined"].items())
    for title, key, unit in rows:
        line = f"  {title[0].upper() + title[1:]:26}{_figure(results[key]):>14} {unit:12}"
        if (figure := results["perftest"].get(key)) is not None:
            line += f"{_figure(figure):>12} by {_PERFTEST[key]}"
        lines.append(line.rstrip())
    if results["transport"] == "verbs" and len(results["perftest"]) < len(_PERFTEST):
        lines.append(
            "For perftest's figures, install it on both hosts, and let it use any TCP port."
        )
    return "\n".join(lines)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}"


_PERFTEST = {
    "round_trip_us": "ib_write_lat, which spins",
    "write_mb_per_second": "ib_write_bw",
    "read_mb_per_second": "ib_read_bw",
}


async def _perftest(meter: Meter, ours: dict[str, Any]) -> dict[str, float]:
    small, large, figures = ours["small_bytes"], ours["large_bytes"], {}
    if one_way := await meter.beside("ib_write_lat", small, 1e6 / ours["round_trip_us"]):
        figures["round_trip_us"] = 2 * one_way
    for program in ("ib_write_bw", "ib_read_bw"):
        key = f"{program.split('_')[1]}_mb_per_second"
        if gigabits := await meter.beside(program, large, ours[key] * 1e6 / large):
            figures[key] = gigabits * 125
    return figures


async def _listen(address: str, config: aiordma.Config) -> None:
    async with aiordma.serve(follow_orders, address, config=config) as server:
        click.echo(f"Listening on {where(address, server.port)}. Ctrl-C ends it.")
        await server.serve_forever()


async def _measure(
    address: str | None, config: aiordma.Config, small: int, large: int, seconds: float
) -> dict[str, Any]:
    async with AsyncExitStack() as stack:
        if address is None:
            conn, _ = await stack.enter_async_context(local_partner(config))
        else:
            conn = await stack.enter_async_context(aiordma.connect(address, config=config))
        meter = Meter(conn, seconds)
        await meter.expect_partner(config.connect_timeout)
        steps = ["checking", "round trip", "rate", "send", "write", "read"]

        def progress(step: str) -> None:
            click.echo(f"[{steps.index(step) + 1}/{len(steps)}] {step}", file=sys.stderr)

        progress("checking")
        await meter.check([small, large])
        results: dict[str, Any] = {
            "transport": conn.transport,
            "declined": dict(conn.declined),
            "loop": loop_name(),
            "peer": address or "a local process",
            "small_bytes": small,
            "large_bytes": large,
        }
        progress("round trip")
        results["round_trip_us"], results["round_trip_p99_us"] = await meter.round_trip(small)
        progress("rate")
        results["messages_per_second"] = await meter.rate(small)
        progress("send")
        results["send_mb_per_second"] = await meter.rate(large) * large / 1e6
        for kind in ("write", "read"):
            progress(kind)
            results[f"{kind}_mb_per_second"] = await meter.transfers(large, kind) * large / 1e6
        results["perftest"] = await _perftest(meter, results)
    return results
