"""Plots of one plan."""

from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from remat_opt._support.files import PathLike
from remat_opt._support.units import format_bytes
from remat_opt.analysis.explain import replay_plan
from remat_opt.core.graph import Floats, Graph, Ints
from remat_opt.core.result import Result
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_IN, PAGE_OUT
from remat_opt.encodings.runs import first_runs, is_page_in, runs_of
from remat_opt.encodings.stored import needed_at_end
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.plot.canvas import (
    BLUE,
    GREEN,
    GREY,
    MOST_LABELS,
    PURPLE,
    RED,
    finish,
    new_figure,
    plain,
    ram_axis,
)
from remat_opt.simulator import Replay, lifetimes_of
from remat_opt.simulator.channels import lanes_of
from remat_opt.simulator.lifetimes import Cause

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CELLS = 300  # along each side of a matrix


def ram(graph: GraphSource, plan: Result, path: PathLike | None = None) -> "Figure":
    """RAM over time, against the budget and the run with nothing recomputed."""
    graph = as_graph(graph)
    judged = replay_plan(graph, plan)
    problem = judged._problem
    figure, (axis,) = new_figure(_title(graph, judged))
    label, unit = ram_axis(max(graph.base_peak, judged.peak_ram))
    actions, _ = judged.schedule._arrays(problem.indexed.ids)
    compute, _, page_in = problem.times
    durations = (
        np.nan_to_num(np.append(compute, page_in)) if graph.base_cost else np.ones(len(compute) + len(graph))
    )
    base = durations[: len(compute)]

    def draw(spans: Floats, used: Ints, **style: Any) -> None:
        edges = 100 * np.append(0, np.cumsum(spans)) / base.sum()
        axis.plot(edges, np.append(used, used[-1]) / unit, drawstyle="steps-post", lw=1.2, **style)

    unplanned = graph.fixed_ram + problem.indexed.unplanned_ram
    draw(base[len(graph.stored) :], unplanned[len(graph.stored) :], color=GREY, label="unplanned")
    if plan.channels and graph.base_cost:  # a step's RAM lasts until the clock moves on from it
        holds_clock = (actions == COMPUTE) | (actions == FREE)
        clock = np.maximum.accumulate(lanes_of(problem, judged.schedule, plan.channels).ends * holds_clock)
        held = np.where(actions == FREE, np.roll(judged.timeline, 1), judged.timeline)
        draw(np.diff(clock, prepend=0), held, color=BLUE, label="planned")
    else:
        during_runs = judged.timeline[(actions == COMPUTE) | (actions == PAGE_IN)]
        runs = runs_of(problem, judged.schedule)[len(graph.stored) :]
        draw(durations[runs], during_runs, color=BLUE, label="planned")
    if plan.budget is not None:
        axis.axhline(plan.budget / unit, color=RED, ls="--", lw=1.2, label="budget")
    if graph.fixed_ram:
        axis.axhspan(0, graph.fixed_ram / unit, color=GREY, alpha=0.15, lw=0, label="fixed RAM")
    axis.set(xlabel="time (% of the unplanned run)", ylabel=label, ylim=(0, None), xlim=(0, None))
    figure.legend(frameon=False, loc="outside lower center", ncols=4)
    return finish(figure, path)


def lifetimes(graph: GraphSource, plan: Result, path: PathLike | None = None) -> "Figure":
    """When each tensor is resident, with reruns and paging marked."""
    graph = as_graph(graph)
    judged = replay_plan(graph, plan)
    spans, marks = _spans(judged)
    figure, (axis,) = new_figure(_title(graph, judged), height=6)
    width = float(np.clip(260 / len(graph), 0.25, 9))
    for kind, colour in (("start", GREY), ("first run", BLUE), ("rerun", RED), ("page-in", GREEN)):
        if spans[kind]:
            axis.hlines(*np.array(spans[kind]).T, color=colour, lw=width)
            axis.plot(
                [],
                [],
                color=colour,
                lw=4,
                label="resident from the start" if kind == "start" else f"resident after a {kind}",
            )
    for kind, colour, marker in (("rerun", RED, "o"), ("page-out", PURPLE, "v"), ("page-in", GREEN, "^")):
        if marks[kind]:
            axis.plot(
                *np.array(marks[kind]).T,
                marker,
                color=colour,
                mec="black",
                mew=0.3,
                ms=max(width, 2.5),
                label=kind,
            )
    axis.set(xlabel="run (computations and page-ins, in order)", ylabel="tensor, in the given order")
    axis.invert_yaxis()
    if len(graph) <= MOST_LABELS:
        axis.set_yticks(range(len(graph)), [plain(node.label[:30]) for node in graph.nodes], fontsize=8)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    return finish(figure, path)


def matrices(graph: GraphSource, plan: Result, path: PathLike | None = None) -> "Figure":
    """R, what each stage computes, and S, what it starts with. A large graph's cells are merged."""
    graph = as_graph(graph)
    judged = replay_plan(graph, plan)
    problem = judged._problem
    runs, count = runs_of(problem, judged.schedule), problem.operation_count
    is_first = first_runs(problem, runs)
    stage = np.append(np.cumsum(is_first) - is_first, count)  # of each run, and of the end
    merged = -(-max(count + 1, len(graph)) // _MOST_CELLS)
    computed, kept = (
        np.zeros((count // merged + 1, (width - 1) // merged + 1)) for width in (count, len(graph))
    )
    computes = ~is_page_in(problem, runs) & (runs >= len(graph.stored))
    computed[stage[:-1][computes] // merged, runs[computes] // merged] = 1
    lasting, skipped = set(needed_at_end(problem, runs)), len(graph.stored)  # those runs are no steps
    for cause, spans in _spans(judged)[0].items():
        for tensor, start, stop in spans:
            first = 0 if cause == "start" else stage[skipped + start] + 1
            stays = skipped + stop == len(runs) and tensor in lasting
            last = stage[skipped + stop - (not stays and problem.arrays.next_version[tensor] < 0)]
            np.add.at(kept[:, tensor // merged], np.arange(first, last + 1) // merged, 1 / merged**2)
    figure, axes = new_figure(_title(graph, judged), columns=2, height=4.8)
    shade = "" if merged == 1 else f" (share of {merged} x {merged})"
    panels = (
        ("R: computed in the stage", "operation", computed),
        (f"S: kept at its start{shade}", "tensor", kept),
    )
    for axis, (title, column, cells) in zip(axes, panels, strict=True):
        extent = (-0.5, cells.shape[1] * merged - 0.5, cells.shape[0] * merged - 0.5, -0.5)
        axis.imshow(
            cells, cmap="Blues", vmin=0, vmax=1, extent=extent, aspect="auto", interpolation="nearest"
        )
        axis.set(title=title, xlabel=column, ylabel="stage")
        axis.locator_params(integer=True)
    return finish(figure, path)


def _spans(
    judged: Replay,
) -> tuple[dict[str, list[tuple[int, int, int]]], dict[str, list[tuple[float, int]]]]:
    """By kind: (tensor, start, stop) of each stay in RAM, and (run, tensor) of each event."""
    actions, tensors = judged.schedule._arrays(judged._problem.indexed.ids)
    runs_before = np.append(0, np.cumsum((actions == COMPUTE) | (actions == PAGE_IN))).tolist()
    spans: dict[str, list[tuple[int, int, int]]] = {cause: [] for cause in get_args(Cause)}
    marks: dict[str, list[tuple[float, int]]] = {cause: [] for cause in get_args(Cause)}
    for tensor, start, stop, cause in lifetimes_of(judged):
        spans[cause].append((tensor, runs_before[start], runs_before[stop]))
        marks[cause].append((runs_before[start] + 0.5, tensor))
    marks["page-out"] = [(runs_before[step], tensors[step]) for step in np.flatnonzero(actions == PAGE_OUT)]
    return spans, marks


def _title(graph: Graph, judged: Replay) -> str:
    return f"{graph.name or 'graph'}: peak {format_bytes(judged.peak_ram)}, overhead {judged.overhead:.2%}"
