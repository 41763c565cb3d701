"""The plot of a plan's compute and transfers over time."""

from typing import TYPE_CHECKING

import numpy as np

from remat_opt._support.files import PathLike
from remat_opt.analysis.explain import replay_plan
from remat_opt.core.result import Result
from remat_opt.core.schedule import COMPUTE, PAGE_IN, PAGE_OUT
from remat_opt.encodings.runs import first_runs
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.plot.canvas import BLUE, GREEN, GREY, PURPLE, RED, finish, new_figure
from remat_opt.simulator.channels import lanes_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HOW = {None: "with blocking transfers", 1: "on one channel", 2: "on two channels"}


def lanes(graph: GraphSource, plan: Result, path: PathLike | None = None) -> "Figure":
    """The processor and the channels over time. A plan made with `overlap` is shown on one channel."""
    graph = as_graph(graph)
    judged = replay_plan(graph, plan)
    problem, channels = judged._problem, plan.channels or (1 if plan.overlap else None)
    actions, nodes = judged.schedule._arrays(problem.indexed.ids)
    if judged._pages:
        problem.require_durations()
    starts, ends, stalls = lanes_of(problem, judged.schedule, channels)
    computes = np.flatnonzero(actions == COMPUTE)
    is_first, end = first_runs(problem, problem.arrays.producer[nodes[computes]]), ends.max()
    reads = 1 if channels == 1 else 2
    bars = [
        ("first run", 0, BLUE, starts[computes[is_first]], ends[computes[is_first]]),
        ("rerun", 0, RED, starts[computes[~is_first]], ends[computes[~is_first]]),
        ("stall", 0, GREY, np.append(0, ends[computes]), np.append(starts[computes], end)),
        ("write", 1, PURPLE, starts[actions == PAGE_OUT], ends[actions == PAGE_OUT]),
        ("read", reads, GREEN, starts[actions == PAGE_IN], ends[actions == PAGE_IN]),
    ]
    timing = judged.timing._replace(stalls=stalls)
    figure, (axis,) = new_figure(f"{graph.name or 'graph'} {_HOW[channels]}: {timing}", height=3)
    unit = 100 / (graph.base_cost or end or 1)
    for label, lane, colour, first, last in bars:
        if spans := [(a * unit, (b - a) * unit) for a, b in zip(first, last, strict=True) if b > a]:
            axis.broken_barh(spans, (lane - 0.4, 0.8), color=colour, lw=0, label=label)
    axis.set_yticks(
        range(reads + 1), ["compute", "channel"] if reads == 1 else ["compute", "writes", "reads"]
    )
    axis.set(xlabel="time (% of the unplanned run)", xlim=(0, None), ylim=(reads + 0.5, -0.5))
    figure.legend(frameon=False, loc="outside lower center", ncols=5)
    return finish(figure, path)
