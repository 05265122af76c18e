"""Run the comparisons in alternating rounds, and print medians, ranges and ratios.

A ratio is the first line's figure over that of the line it is on, taken round by round.
"""

import argparse
import resource
import statistics
import sys

from . import crowd, host_cost, model_link, plot, weights_simulation
from .comparisons import across_sizes, host_comparisons, verbs_comparisons
from .harness import LOOPS
from .report import Comparison, measure, show
from .verbs_floors import Port, chosen_port


def _sizes(text: str) -> list[int]:
    shifts = {"K": 10, "M": 20}
    return [int(each.rstrip("KM")) << shifts.get(each[-1], 0) for each in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the titles that contain any of these")
    parser.add_argument("--verbs", action="store_true", help="the comparisons that need a device")
    parser.add_argument("--list", action="store_true", help="print the titles, and run nothing")
    parser.add_argument("--loop", choices=LOOPS, default="uvloop")
    parser.add_argument("--rounds", type=int, help="5, or 3 with --verbs")
    parser.add_argument("--plot", metavar="SVG", help="draw the comparison across sizes")
    parser.add_argument(
        "--sizes", type=_sizes, default=[], help="for the rows of arrays, such as 100003,256K,4M"
    )
    parser.add_argument("--ucx", metavar="FOLDER", help="a UCX with verbs, to run UCXX on a device")
    args = parser.parse_args()
    rounds = args.rounds or (3 if args.verbs else 5)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    failures = []

    def chosen(title: str) -> bool:
        wanted = not args.only or any(word in title for word in args.only)
        if wanted and args.list:
            print(title)
        return wanted and not args.list

    def report(comparison: Comparison) -> dict[str, float]:
        samples = measure(comparison, args.loop, rounds)
        show(f"{comparison.title}, {args.loop}", comparison.unit, samples)
        failures.extend(f"{name} in {comparison.title}" for name in samples if not samples[name])
        return {name: statistics.median(values) for name, values in samples.items() if values}

    port = chosen_port() if args.verbs and not args.list else Port()
    for comparison in (
        verbs_comparisons(port, args.sizes, args.ucx)
        if args.verbs
        else host_comparisons(args.sizes)
    ):
        if chosen(comparison.title):
            report(comparison)
    if args.verbs and chosen(crowd.TITLE):
        crowd.report(args.loop, rounds)
    if not args.verbs:
        rows = {size: report(each) for size, each in across_sizes() if chosen(each.title)}
        if args.plot and rows:
            plot.draw(rows, args.plot)
        failures += model_link.report(chosen, args.sizes, rounds)
        for module in (host_cost, weights_simulation):
            if chosen(module.TITLE):
                module.report(rounds)
    if failures:
        sys.exit(f"Failed: {'; '.join(failures)}")


main()
