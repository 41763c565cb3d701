"""The largest batch that fits a budget, by bisection over batch sizes."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from remat_opt._support.signals import interruptible
from remat_opt._support.units import Budget, format_exact_bytes, require_number
from remat_opt.core.bound import ScheduleClass
from remat_opt.core.constraint import Constraint
from remat_opt.core.graph import Graph, Node, numbered
from remat_opt.core.graph.arrays import unplanned_ram
from remat_opt.core.graph.node import MAX_BYTES, PAGING_COSTS
from remat_opt.core.result import Result
from remat_opt.core.storage import Storage
from remat_opt.engine.settings import Settings
from remat_opt.errors import GraphError, OptionError
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.methods.table import Choice
from remat_opt.studies.probing import Prober

_COSTS = ("cost_cpu", *PAGING_COSTS)


@dataclass(frozen=True, kw_only=True)
class LargestBatch:
    """The largest batch found to fit, with its graph and plan. Above `batch_bound`, none of `covers` fits.

    `plain_batch_size` is what fits with nothing recomputed. If no batch fits, `batch_size` is 0,
    and `graph` and `plan` are those of a batch of one.
    """

    status: str
    batch_size: int
    batch_bound: int
    plain_batch_size: int
    graph: Graph
    plan: Result
    covers: ScheduleClass | None = None

    @property
    def gain(self) -> float | None:
        """The batch as a multiple of the plain one."""
        return self.batch_size / self.plain_batch_size if self.plain_batch_size else None


@interruptible
def max_batch(
    graph: GraphSource,
    budget: Budget,
    batch_size: int = 1,
    *,
    max_overhead: float | None = None,
    method: Choice = None,
    solver: object = None,
    reorder: bool = False,
    storage: Storage | str | None = None,
    channels: int | None = None,
    constraints: Iterable[Constraint] | None = None,
    time_limit: float | None = None,
    seed: int | None = None,
) -> LargestBatch:
    """The largest batch that fits `budget`, for a graph that was measured at `batch_size`.

    Sizes and costs grow with the batch, and `fixed_ram` does not. `max_overhead` is one extra
    forward pass by default, and `math.inf` allows any.
    """
    graph = as_graph(graph)
    require_number("batch_size", batch_size, least=1, whole=True)
    if graph.stored:
        raise GraphError(
            "The graph has stored tensors, and does not say which other sizes and costs stay the same as the "
            "batch grows, as those of the weights' gradients do. Build it at each batch size, and solve each."
        )
    limit = graph.budget_bytes(budget)
    overhead = _forward_share(graph) if max_overhead is None else max_overhead
    prober = Prober(
        overhead,
        method,
        reorder,
        storage,
        channels,
        constraints,
        Settings(solver=solver, time_limit=time_limit, seed=seed),
    )
    if graph.base_peak == graph.fixed_ram:
        raise GraphError("The graph has no activations, so any batch fits. Give its nodes a cost_ram.")
    total = sum(node.cost_ram + node.workspace for node in graph.nodes)
    floor = numbered(graph).least_ram
    bound = untried = max(0, limit - graph.fixed_ram) * batch_size // floor
    if total * bound // batch_size > MAX_BYTES // 2:
        raise OptionError(
            f"The budget of {format_exact_bytes(limit)} is too large to count in. Check its unit."
        )
    plain = bisect_right(range(1, bound + 1), limit, key=_base_peaks(graph, batch_size))

    # Latency does not grow with the batch and the time allowed does, so a larger batch may yet fit.
    device = prober.rules.storage
    monotonic = prober.rules.max_slowdown is None or not (
        device and device.read_latency + device.write_latency
    )
    best, batch = 0, max(plain, 1)
    started = prober.clock.elapsed
    scaled = _at_batch(graph, batch, batch_size)
    least_seconds = 2 * (prober.clock.elapsed - started)  # to scale a large graph and to index it
    result, proven = prober.probe(scaled, limit)
    found = (scaled, result)
    while True:
        if result.schedule is not None:
            best, found = batch, (scaled, result)
        else:
            found = found if best else (scaled, result)
            untried = min(untried, batch - 1)
            bound = min(bound, batch - 1) if proven and monotonic else bound
        if best >= untried or prober.clock.remaining <= least_seconds:
            break
        # While the range is wide, halving its ratio finds a gain sooner.
        batch = math.isqrt(best * untried) if 0 < 4 * best < untried else (best + untried + 1) // 2
        scaled = _at_batch(graph, batch, batch_size)
        result, proven = prober.probe(scaled, limit)
    return LargestBatch(
        status=found[1].status if best == 0 else "optimal" if best >= bound else "feasible",
        batch_size=best,
        batch_bound=max(bound, best),
        plain_batch_size=plain,
        graph=found[0],
        covers=prober.covers,
        plan=prober.cheapest(*found),
    )


def _forward_share(graph: Graph) -> float:
    forward = sum(node.cost_cpu for node in graph.operations if not node.backward)
    return forward / graph.base_cost if graph.base_cost else 0.0


def _base_peaks(graph: Graph, measured_at: int) -> Callable[[int], int]:
    """By batch, without building each graph."""
    arrays = numbered(graph).arrays
    size, workspace = arrays.size.astype(object), arrays.workspace.astype(object)  # products may pass 64 bits

    def peak(batch: int) -> int:
        scaled = (_bytes_at(amount, batch, measured_at).astype(np.int64) for amount in (size, workspace))
        return graph.fixed_ram + int(unplanned_ram(arrays, *scaled).max())

    return peak


def _bytes_at(amount: Any, batch: int, measured_at: int) -> Any:
    """Rounded up, so that a plan never counts on part of a byte."""
    return -(-amount * batch // measured_at)


def _at_batch(graph: Graph, batch: int, measured_at: int) -> Graph:
    if batch == measured_at:
        return graph

    def scaled(node: Node) -> dict[str, Any]:
        values = vars(node)
        return {
            **{name: values[name] * batch / measured_at for name in _COSTS if values[name]},
            "cost_ram": _bytes_at(node.cost_ram, batch, measured_at),
            "workspace": _bytes_at(node.workspace, batch, measured_at),
        }

    return graph._with_amounts(scaled)
