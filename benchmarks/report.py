"""Running a comparison's contenders in alternating rounds, and printing their figures."""

import statistics
from typing import NamedTuple

from .harness import Failed, Figure, Job, run_undisturbed

Samples = dict[str, list[float]]  # by contender, one for each round; empty if it failed


class Comparison(NamedTuple):
    title: str
    unit: str
    ours: Job
    others: dict[str, Job]


def measure(comparison: Comparison, loop: str, rounds: int) -> Samples:
    others = {} if loop == "trio" else comparison.others  # they need asyncio
    jobs = {"aiordma": comparison.ours} | others
    samples: Samples = {name: [] for name in jobs}
    for number in range(rounds if comparison.others else 1):
        # Back and forth, so that a drift in the machine's speed favours none of them.
        for name in list(jobs)[:: -1 if number % 2 else 1]:
            try:
                samples[name].append(run_undisturbed(jobs[name], loop))
            except Failed:
                del jobs[name]
                samples[name].clear()
    return samples


def show(title: str, unit: str, samples: Samples) -> None:
    """Print each median and range, and the first contender's ratio to each of the others."""
    print(title)
    first = next(iter(samples.values()))
    for name, values in samples.items():
        if not values:
            print(f"    {name:24}    failed", flush=True)
            continue
        line = f"    {name:24}{statistics.median(values):10.4g} {unit:8} {_range(values, 4)}"
        for note, _ in values[0].notes if isinstance(values[0], Figure) else ():
            line += f", {note} {statistics.median(dict(each.notes)[note] for each in values):.4g}"
        if first and values is not first and all(values):
            ratios = [ours / theirs for ours, theirs in zip(first, values, strict=True)]
            line += f"; ratio {statistics.median(ratios):.3g} {_range(ratios, 3)}"
        print(line, flush=True)


def _range(values: list[float], digits: int) -> str:
    return f"({min(values):.{digits}g} to {max(values):.{digits}g})"
