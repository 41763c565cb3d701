"""What a plan holds at its peak, and what it pays for."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from remat_opt.analysis.simulate import simulate
from remat_opt.core.graph import Graph, NodeId
from remat_opt.core.result import Result
from remat_opt.core.schedule import Step
from remat_opt.errors import PlanError
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.simulator import Replay


class Resident(NamedTuple):
    node: NodeId
    bytes: int


class Extra(NamedTuple):
    """The reruns of one operation, or the page-ins of one tensor with its page-out, if it has either."""

    node: NodeId
    times: int
    cost: float


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Lists are sorted largest first. `fixed_ram`, `workspace` and `resident` add up to `peak_ram`."""

    peak_ram: int
    peak_step: int
    running: Step
    fixed_ram: int
    workspace: int
    resident: list[Resident]
    recomputed: list[Extra]
    paged: list[Extra]


def replay_plan(graph: Graph, plan: Result) -> Replay:
    """For showing a plan, which must at least run."""
    if plan.schedule is None:
        raise PlanError(
            f"There is no schedule to show: the status is {plan.status}. Solve with a larger budget."
        )
    judged = simulate(graph, plan, constraints=())
    if not judged._complete:
        raise PlanError(f"The plan does not run on this graph. {judged.message} Solve again.")
    return judged


def explain(graph: GraphSource, plan: Result) -> Explanation:
    """The tensors resident at a plan's peak, and what it recomputes or pages at what cost."""
    graph = as_graph(graph)
    judged = replay_plan(graph, plan)
    prices, steps = judged._problem.prices, Counter(judged.schedule)
    resident = [Resident(node, graph.node(node).cost_ram) for node in judged.resident_at(judged.peak_step)]
    recomputed, paged, stored = [], [], set(graph.stored)
    for (action, node), times in steps.items():
        if action == "compute" and times > 1:
            recomputed.append(
                Extra(node, times - 1, (times - 1) * float(prices.compute[graph.operation_index(node)]))
            )
        elif action == "page_out" or (action == "page_in" and node in stored):
            tensor, returns = graph.tensor_index(node), steps[Step("page_in", node)]
            writes = steps[Step("page_out", node)]
            cost = float(writes * prices.page_out[tensor] + returns * prices.page_in[tensor])
            paged.append(Extra(node, returns, cost if cost == cost else 0.0))  # NaN where nothing prices it
    return Explanation(
        peak_ram=judged.peak_ram,
        peak_step=judged.peak_step,
        running=judged.schedule[judged.peak_step],
        fixed_ram=graph.fixed_ram,
        workspace=judged.peak_ram - graph.fixed_ram - sum(tensor.bytes for tensor in resident),
        resident=sorted(resident, key=lambda tensor: -tensor.bytes),
        recomputed=sorted(recomputed, key=lambda extra: -extra.cost),
        paged=sorted(paged, key=lambda extra: -extra.cost),
    )
