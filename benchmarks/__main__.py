"""Run the comparisons in interleaved rounds, and print medians, ratios and targets."""

import argparse
import resource
import statistics

from . import host_cost, model_link, plot
from .comparisons import Comparison, host_comparisons, sizes, verbs_comparisons
from .harness import LOOPS, Latency, run_undisturbed


def report(comparison: Comparison, loop: str, rounds: int) -> dict[str, float]:
    title, unit, ours, others, target, beside = comparison
    others, beside = ({}, {}) if loop == "trio" else (others, beside or {})  # they need asyncio
    jobs = {"aiordma": ours} | others | beside
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds if comparison.others else 1):
        for name, job in jobs.items():
            samples[name].append(run_undisturbed(job, loop))
    medians = {name: statistics.median(values) for name, values in samples.items()}
    verdict = ""
    if best := (max if unit.endswith("/s") else min)(map(medians.get, others), default=0):
        verdict = f": ratio {(ratio := medians['aiordma'] / best):.3g}"
        if target:
            bound = float(target[2:])
            met = ratio <= bound if target.startswith("<") else ratio >= bound
            verdict += f", target {target} {'met' if met else 'MISSED'}"
    print(f"{title}, {loop}{verdict}")
    for name, values in samples.items():
        notes = f"({min(values):.4g} to {max(values):.4g})"
        if isinstance(values[0], Latency):
            notes += f", 99th percentile {statistics.median(each.p99 for each in values):.4g}"
        print(f"    {name:16}{medians[name]:10.4g} {unit:8} {notes}", flush=True)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the titles that contain any of these")
    parser.add_argument("--verbs", action="store_true", help="the comparisons that need a device")
    parser.add_argument("--loop", choices=LOOPS, default="uvloop")
    parser.add_argument("--rounds", type=int, help="5, or 3 with --verbs")
    parser.add_argument("--plot", metavar="SVG", help="draw the comparison across sizes")
    args = parser.parse_args()
    rounds = args.rounds or (3 if args.verbs else 5)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)

    def chosen(title: str) -> bool:
        return not args.only or any(word in title for word in args.only)

    for comparison in verbs_comparisons() if args.verbs else host_comparisons():
        if chosen(comparison.title):
            report(comparison, args.loop, rounds)
    if not args.verbs:
        rows = {size: report(c, args.loop, rounds) for size, c in sizes() if chosen(c.title)}
        if args.plot:
            plot.draw(rows, args.plot)
        for module in (host_cost, model_link):
            if chosen(module.TITLE):
                module.report(rounds)


main()
