"""The table of graphs, budgets and costs to reach."""

import csv
from pathlib import Path
from typing import NamedTuple

import remat_opt as ro
from tests.support.checks import wait_for_kernels

SHARED = Path(__file__).resolve().parents[2] / "shared"
DEFAULT_GRAPHS, DEFAULT_TARGETS = SHARED / "graphs", SHARED / "targets.csv"


class Target(NamedTuple):
    tier: str
    name: str
    share: str
    budget: int
    max_slowdown: float | None
    lower_bound: float
    best_known: float | None
    path: Path

    def graph(self):
        return ro.read_graph(self.path)

    def __str__(self):
        return f"{self.name}-{self.share or self.budget}"


def read_targets(targets: Path, graphs: Path, *tiers: str) -> list[Target]:
    if not targets.exists():
        return []
    with targets.open(newline="") as file:
        return [
            Target(
                row["tier"],
                row["graph"],
                row["share"],
                int(row["budget"]),
                float(row["max_slowdown"]) if row["max_slowdown"] else None,
                float(row["lower_bound"]),
                float(row["best_known"]) if row["best_known"] else None,
                graphs / f"{row['graph']}.json",
            )
            for row in csv.DictReader(file)
            if row["tier"] in tiers
        ]


def warm_up():
    """Load the kernels and the solver, so that no measurement pays for it."""
    ro.solve("example:chain:8", 4)
    ro.solve("example:chain:8", 4, "search", work_limit=0.01)
    ro.solve("example:chain:8", 4, "greedy")
    ro.solve("example:edge-vgg", "50%", "search", channels=1, work_limit=0.01)
    wait_for_kernels()
