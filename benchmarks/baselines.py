"""Print each baseline's cost over the optimum on the Keras graphs: `python -m benchmarks.baselines`."""

import argparse
from pathlib import Path
from statistics import geometric_mean

import remat_opt as ro
from benchmarks.targets import DEFAULT_GRAPHS
from remat_opt.baselines.base import Baseline
from remat_opt.methods.table import METHODS

BUDGETS = [f"{share}%" for share in range(100, 35, -10)]
PAPER = {"keras_mobilenet": 1.14, "keras_vgg16": 1.28, "keras_unet": 1.27, "keras_resnet50": 1.20}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=Path, default=DEFAULT_GRAPHS)
    paths = sorted(parser.parse_args().graphs.glob("keras_*.json"))
    baselines = [name for name, method in METHODS.items() if isinstance(method, Baseline)]
    table = ro.sweep(paths, BUDGETS, ["adaptive", *baselines], time_limit=10)
    best = {(row.graph, row.budget): row.cost for row in table if row.method == "adaptive" and row.cost}

    def cell(graph, method):
        rows = [
            row for row in table if (row.graph, row.method) == (graph, method) and (graph, row.budget) in best
        ]
        ratios = [row.cost / best[graph, row.budget] for row in rows if row.cost]
        return f"{geometric_mean(ratios):.2f} ({len(ratios)}/{len(rows)})" if ratios else "none fits"

    print(f"| Method | {' | '.join(path.stem.removeprefix('keras_') for path in paths)} |")
    print("| --- " * (len(paths) + 1) + "|")
    for method in baselines:
        print(f"| `{method}` | {' | '.join(cell(graph, method) for graph in table.graphs)} |")
    print(f"| Chen sqrt in the Checkmate paper | {' | '.join(str(PAPER.get(p.stem, '')) for p in paths)} |")
    print(
        f"\nLargest gap of a reference plan: {max(r.gap or 0 for r in table if r.method == 'adaptive'):.3%}."
    )


if __name__ == "__main__":
    main()
