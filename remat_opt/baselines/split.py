"""Judging a user's own split of the forward tensors into saved and recomputed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from remat_opt.baselines.checkpoints import droppable, runs_keeping
from remat_opt.baselines.estimate import Level, estimate_backward, nearest_candidates
from remat_opt.core.graph import NodeId
from remat_opt.core.problem import Problem
from remat_opt.encodings.runs import schedule_from_runs
from remat_opt.errors import OptionError
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.simulator import Replay, replay

if TYPE_CHECKING:
    import networkx as nx


@dataclass(frozen=True)
class Split:
    """`recomputed_cost` counts the recomputed candidates alone, as the knapsack does; `replay` counts all.

    `trace` is PyTorch's estimate of the candidates' bytes through the backward pass.
    """

    saved_bytes: int
    recomputed_cost: float
    peak_ram: int
    replay: Replay
    trace: tuple[Level, ...] = ()

    @property
    def estimated_peak(self) -> int:
        """It leaves out `fixed_ram`, gradients and all else that is no candidate."""
        return max((level.bytes for level in self.trace), default=0)


def saved_candidates(problem: Problem) -> list[int]:
    """The forward tensors that the backward pass reads, and that could be recomputed instead."""
    backward = (v for v, node in enumerate(problem.graph.operations) if node.backward)
    return sorted(droppable(problem).intersection(tensor for v in backward for tensor in problem.inputs[v]))


def evaluate_split(
    graph: GraphSource,
    saved: Iterable[NodeId],
    recomputed: Iterable[NodeId],
    candidates: Iterable[NodeId] | None = None,
) -> Split:
    """Replay a split, which must name each candidate once."""
    problem = Problem(graph := as_graph(graph))
    kept, dropped = ([graph.tensor_index(node) for node in nodes] for nodes in (saved, recomputed))
    named, expected = Counter(kept + dropped), _candidates(problem, candidates)
    for fault, tensors in (
        ("repeats", [tensor for tensor, times in named.items() if times > 1]),
        ("misses", sorted(expected - named.keys())),
        ("names a node that is no candidate,", sorted(named.keys() - expected)),
    ):
        if tensors:
            raise OptionError(
                f"The split {fault} {problem.indexed.ids[tensors[0]]!r}. Name each candidate exactly once."
            )
    judged = replay(problem, schedule_from_runs(problem, runs_keeping(problem, set(kept))))
    return Split(
        saved_bytes=sum(problem.size[tensor] for tensor in kept),
        recomputed_cost=sum(graph.operations[v].cost_cpu for v in {problem.producer[t] for t in dropped}),
        peak_ram=judged.peak_ram,
        replay=judged,
        trace=estimate_backward(problem, expected, set(kept)),
    )


def candidate_graph(
    graph: GraphSource, candidates: Iterable[NodeId] | None = None, *, through_paths: bool = False
) -> "nx.DiGraph":
    """The candidates alone, with their direct edges, or with one for each path through no third candidate."""
    problem = Problem(graph := as_graph(graph))
    chosen = _candidates(problem, candidates)
    reduced = graph.to_networkx().subgraph(problem.indexed.ids[tensor] for tensor in chosen).copy()
    ids = problem.indexed.ids
    for tensor, sources in nearest_candidates(problem, chosen, through_paths=through_paths).items():
        reduced.add_edges_from((ids[source], ids[tensor]) for source in sources)
    return reduced


def _candidates(problem: Problem, named: Iterable[NodeId] | None) -> set[int]:
    return set(saved_candidates(problem) if named is None else map(problem.graph.tensor_index, named))
