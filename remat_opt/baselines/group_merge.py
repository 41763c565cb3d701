"""Merging forward operations into groups that are recomputed together."""

from dataclasses import dataclass

from remat_opt._support.units import require_number
from remat_opt.baselines.base import Attempt, Baseline, search_knob, size_settings
from remat_opt.baselines.checkpoints import forward_sizes, results_of, runs_keeping
from remat_opt.core.problem import Problem
from remat_opt.simulator import Replay


@dataclass(frozen=True, kw_only=True)
class GroupMerge(Baseline):
    """Each operation joins its unkept inputs' groups while the merged size fits a cap.

    cap: in bytes; by default, the cap that gives the cheapest schedule that fits.
    """

    name = "group-merge"
    cap: int | None = None

    def __post_init__(self) -> None:
        require_number("cap", self.cap, least=0, whole=True)

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        sizes = forward_sizes(problem)

        def with_cap(cap: int) -> Replay:
            kept, largest = _merge(problem, sizes, cap)
            estimate = sum(sizes[operation] for operation in kept) + largest
            return attempt(runs_keeping(problem, results_of(problem, kept)), cap=cap, estimate=estimate)

        search_knob(size_settings(list(sizes.values())) if self.cap is None else [self.cap], with_cap)


def _merge(problem: Problem, sizes: dict[int, int], cap: int) -> tuple[set[int], int]:
    """The operations whose results are kept, and the size of the largest group."""
    from networkx.utils import UnionFind

    groups, group_bytes, kept, largest = UnionFind(), dict[int, int](), set[int](), 0
    for operation, size in sizes.items():
        members: dict[int, list[int]] = {}
        for parent in {problem.producer[tensor] for tensor in problem.inputs[operation]} - kept:
            if parent in sizes:
                members.setdefault(groups[parent], []).append(parent)
        joined = []
        for group in sorted(members, key=lambda group: (group_bytes[group], min(members[group]))):
            if size + group_bytes[group] <= cap:
                size += group_bytes[group]
                joined.append(group)
        if size > cap or (members and not joined) or not problem.limits.may_rerun[operation]:
            kept.add(operation)
            continue
        kept.update(parent for group in members.keys() - joined for parent in members[group])
        groups.union(operation, *joined)
        group_bytes[groups[operation]], largest = size, max(largest, size)
    return kept, largest
