"""Print the Markdown table of overhead, bound and seconds for each method: `python -m benchmarks.table`."""

import argparse
import math
from pathlib import Path
from statistics import median

import remat_opt as ro
from benchmarks.targets import DEFAULT_GRAPHS, DEFAULT_TARGETS, read_targets, warm_up

METHODS = ("adaptive", "search")
# Overhead in percent / seconds, as their authors report them on their own machines.
PUBLISHED = {
    "keras_resnet50-80%": "Checkmate 0.3 / 485; Moccasin 0.3 / 69; FastSA 0.4 / 11",
    "layered_100-80%": "Checkmate 2.3 / 23; Moccasin 2.3 / 10; FastSA 0.3 / 12",
    "layered_250-80%": "Moccasin 4.9 / 640; FastSA 0.0 / 15",
    "layered_500-80%": "Moccasin 3.4 / 1805; FastSA 2.3 / 21",
    "layered_1000-80%": "Moccasin 3.4 / 3612; FastSA 2.5 / 36",
}


def cell(result):
    if isinstance(result, str):
        return result
    overhead = "none" if result.cost is None else f"{100 * result.overhead:.3f}"
    bound = "-" if result.lower_bound is None else f"{100 * (result.lower_bound / result.base_cost - 1):.3f}"
    return f"{overhead} / {bound} / {result.seconds:.1f}"


def run(row, method, seconds):
    if row.tier == "reorder" and method not in ("adaptive", "search"):
        return "cannot reorder"
    try:
        return ro.solve(row.graph(), row.budget, method, time_limit=seconds, reorder=row.tier == "reorder")
    except ro.OptionError:
        return "too large"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=Path, default=DEFAULT_GRAPHS)
    parser.add_argument("--targets", type=Path, default=DEFAULT_TARGETS)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--tiers", nargs="+", default=["proven", "hard", "reorder"])
    options = parser.parse_args()
    rows = read_targets(options.targets, options.graphs, *options.tiers)
    if not rows:
        parser.error(f"{options.targets} has no rows to measure. Pass --graphs and --targets.")
    warm_up()
    print(
        f"| Graph | Budget | Order | Best known | {' | '.join(options.methods)} | Published, other machines |"
    )
    print("| --- " * (5 + len(options.methods)) + "|")
    misses, gaps = [], []
    for row in (row for row in rows if row.tier != "proven" or str(row) in PUBLISHED):
        results = [run(row, method, options.seconds) for method in options.methods]
        first = results[0]
        known = f"{100 * (row.best_known / first.base_cost - 1):.3f}" if row.best_known else "-"
        order = "any" if row.tier == "reorder" else "given"
        cells = [row.name, row.share, order, known, *map(cell, results), PUBLISHED.get(str(row), "")]
        print(f"| {' | '.join(cells)} |", flush=True)
        misses += [f"{row} ({order})"] * bool(
            row.best_known and (first.cost or math.inf) > row.best_known * 1.0005
        )
        gaps += [first.gap] * (row.tier == "hard" and first.gap is not None)
    print(f"\nMedian gap on the hard rows: {median(gaps or [float('nan')]):.3%}.")
    print(f"Rows more than 0.05% above the best known: {', '.join(misses) or 'none'}.")


if __name__ == "__main__":
    main()
