"""What a benchmark's rows add up to."""

from collections.abc import Iterable
from statistics import geometric_mean, median
from typing import NamedTuple

from remat_opt.studies.sweeps.table import Row, Sweep

Case = tuple[str, int]  # a graph and a budget
SETTLED = ("optimal", "infeasible")


class Standing(NamedTuple):
    """One formulation on one solver, over the cases that it took.

    The ratios are geometric means against the benchmark's first entry, over the cases that both took.
    `time_ratio` is None unless the first entry settled some, and counts those alone. In `capped` of them this
    entry reached its time limit, so the true ratio is higher.
    """

    entry: str
    cases: int
    planned: int  # with a valid plan
    settled: int  # proven optimal or infeasible
    median_seconds: float | None  # of the settled ones
    longest_seconds: float | None
    cost_ratio: float | None
    time_ratio: float | None
    timed: int
    capped: int


class Benchmark(Sweep):
    """A sweep whose rows have an `lp_bound`. A formulation that does not take a case has `refused` there."""

    def standings(self) -> list[Standing]:
        entries = by_entry(self)
        first = next(iter(entries.values()))
        return [_standing(name, rows, first) for name, rows in entries.items()]


def by_entry(rows: Iterable[Row]) -> dict[str, dict[Case, Row]]:
    """The cases that each formulation and solver took. An error counts as a case that was lost."""
    entries: dict[str, dict[Case, Row]] = {}
    for row in rows:
        if row.status != "refused":
            name = row.method if row.solver is None else f"{row.method}/{row.solver}"
            entries.setdefault(name, {})[row.graph, row.budget] = row
    return entries


def _standing(name: str, rows: dict[Case, Row], first: dict[Case, Row]) -> Standing:
    seconds = [row.seconds or 0 for row in rows.values() if row.status in SETTLED]
    pairs = [(row, first[case]) for case, row in rows.items() if case in first]
    costs = [ours.cost / theirs.cost for ours, theirs in pairs if ours.cost and theirs.cost]
    timed = [
        (ours, theirs)
        for ours, theirs in pairs
        if theirs.status in SETTLED and theirs.seconds and ours.seconds
    ]
    return Standing(
        entry=name,
        cases=len(rows),
        planned=sum(row.cost is not None for row in rows.values()),
        settled=len(seconds),
        median_seconds=median(seconds) if seconds else None,
        longest_seconds=max(seconds, default=None),
        cost_ratio=geometric_mean(costs) if costs else None,
        time_ratio=geometric_mean((a.seconds or 0) / (b.seconds or 1) for a, b in timed) if timed else None,
        timed=len(timed),
        capped=sum(bool(ours.timed_out) for ours, _ in timed),
    )
