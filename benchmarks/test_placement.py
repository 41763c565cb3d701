"""Addresses for the reference plans, and for very large ones. Only `place` is timed, with its defaults."""

import time
from statistics import median

import pytest

import remat_opt as ro
from tests.support.arena import assert_runs_in_arena


def plan_for(row):
    graph = row.graph()
    if row.tier == "proven":
        return graph, ro.solve(graph, row.budget)
    rules = {"objective": "energy", "max_slowdown": row.max_slowdown, "overlap": True}
    return graph, ro.solve(graph, row.budget, "adaptive-offload", gap=5e-6, **rules)


def timed(graph, plan, alignment):
    start = time.perf_counter()
    placement = ro.place(graph, plan, alignment)
    return placement, time.perf_counter() - start


def holes(graph, placement):
    """The arena above the activation peak, as a fraction of it."""
    return placement.size / (placement.plan.peak_ram - graph.fixed_ram) - 1


@pytest.fixture(scope="module", autouse=True)
def _allocator_loaded():
    ro.place("example:chain:4", ro.solve("example:chain:4", 4), 1)


@pytest.mark.parametrize("alignment", [1, 64])
def test_reference_plans(alignment, targets, once, report):
    rows = targets("proven", "offload")
    cases = [plan_for(row) for row in rows]
    runs = once(lambda: [timed(graph, plan, alignment) for graph, plan in cases])
    excess, dearer = [], []
    for row, (graph, plan), (placement, _) in zip(rows, cases, runs, strict=True):
        assert_runs_in_arena(graph, placement)
        assert placement.size + graph.fixed_ram <= row.budget
        excess.append(holes(graph, placement))
        dearer += [f"{row} at {placement.plan.cost / plan.cost - 1:+.4%}"] * placement.replanned
    seconds = [taken for _, taken in runs]
    llama = [taken for row, taken in zip(rows, seconds, strict=True) if "llama" in row.name]
    report(
        f"alignment {alignment}: {len(rows)} plans within budget, {excess.count(0)} in exactly their peak, "
        f"the worst {max(excess):.4%} above it; median {median(seconds):.3f} s, "
        f"longest {max(seconds):.2f} s, Llama-7B at most {max(llama, default=0):.2f} s; "
        f"planned again: {', '.join(dearer) or 'none'}"
    )


@pytest.mark.parametrize("layers", [107, 1071, 3571])
def test_large_transformers(layers, once, report):
    graph = ro.examples.transformer(layers)
    plan = ro.solve(graph, "50%", time_limit=10)
    placement, seconds = once(lambda: timed(graph, plan, 64))
    report(
        f"transformer of {len(graph):,} nodes: {len(placement.blocks):,} blocks in {seconds:.1f} s, "
        f"{holes(graph, placement):.4%} above the peak, planned again: {placement.replanned}"
    )
    assert placement.size + graph.fixed_ram <= plan.budget
