"""The results of ``aiordma bench`` as Markdown, aligned so that it also reads in a terminal."""

from itertools import zip_longest
from typing import Any

from .._base.log import printable, size_text

_PERFTEST = {
    "round_trip_us": "ib_write_lat, which spins",
    "write_mb_per_second": "ib_write_bw",
    "read_mb_per_second": "ib_read_bw",
}


def report(results: dict[str, Any]) -> str:
    lines = [printable("{transport} on {loop}, to {peer}".format(**results))]
    lines += (f"- Not {name}: {printable(why)}" for name, why in results["declined"].items())
    if results["gpu_path"]:
        lines.append(f"- GPU memory's path here: {results['gpu_path']}")
    if results["transport"] == "verbs" and len(results["perftest"]) < len(_PERFTEST):
        lines.append(
            "- For perftest's figures, install it on both hosts, and let it use any TCP port."
        )
    return "\n\n".join(["\n".join(lines), _table(_hosts(results)), _table(_figures(results))])


def _hosts(results: dict[str, Any]) -> list[list[str]]:
    here, there = results["here"], results["there"]
    rows = [["", "Here", "There"]]
    for key in ("software", "machine", "memory"):
        rows.append([key.capitalize(), here[key], there[key]])
    pairs = zip_longest(here["cards"], there["cards"], fillvalue="unknown")
    return rows + [["Card", *pair] for pair in pairs]


def _figures(results: dict[str, Any]) -> list[list[str]]:
    small, large, page = (size_text(results[f"{k}_bytes"]) for k in ("small", "large", "page"))
    pages = f"{results['pages']:,} scattered pages of {page}"
    titles = {
        "round_trip_us": f"Round trip, {small}",
        "round_trip_p99_us": "Its 99th percentile",
        "messages_per_second": f"Rate, {small}",
        "send_mb_per_second": f"Send, {large}",
        "write_mb_per_second": f"Write, {large}",
        "read_mb_per_second": f"Read, {large}",
        "write_pages_mb_per_second": f"Write, {pages}",
        "read_pages_mb_per_second": f"Read, {pages}",
    }
    theirs = {k: f"{_figure(k, v)} by {_PERFTEST[k]}" for k, v in results["perftest"].items()}
    rows = [["", "aiordma", "perftest, in host memory"]]
    rows += ([title, _figure(k, results[k]), theirs.get(k, "")] for k, title in titles.items())
    return rows if theirs else [row[:2] for row in rows]


def _figure(key: str, value: float) -> str:
    number = f"{value:,.0f}" if value >= 1000 else f"{value:.1f}"
    if key.endswith("_mb_per_second"):
        return f"{number} MB/s ({value / 125:.1f} Gb/s)"
    return f"{number} {'µs' if key.endswith('_us') else 'messages/s'}"


def _table(rows: list[list[str]]) -> str:
    # The far end wrote some of the cells.
    cells = [[printable(cell, 100).replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
