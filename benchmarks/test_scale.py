"""Very large graphs, each in a process of its own so that its memory can be measured."""

import dataclasses
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import remat_opt as ro
from benchmarks.targets import warm_up


def end_to_end(graph, copies):
    """Copies of a step, each starting from the last result of the one before, with no outputs."""
    nodes, edges = [], []
    for copy in range(copies):
        nodes += [dataclasses.replace(node, id=f"{copy}/{node.id}", output=False) for node in graph.nodes]
        edges += [(f"{copy}/{u}", f"{copy}/{v}") for u, v in graph.edges]
        edges += [(f"{copy - 1}/{graph.order[-1]}", f"{copy}/{graph.order[0]}")] * (copy > 0)
    return ro.Graph(nodes, edges, fixed_ram=graph.fixed_ram)


def peak_megabytes():
    """Linux's figure for this program alone; `getrusage` would include the parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(make, budget, time_limit):
    warm_up()
    idle = peak_megabytes()
    graph, plans = make(), []
    start = time.perf_counter()
    result = ro.solve(graph, budget, time_limit=time_limit, progress=plans.append)
    seconds = time.perf_counter() - start
    first = next(step.seconds for step in plans if step.cost is not None)
    return len(graph), result, seconds, first, idle, peak_megabytes()


def alone(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def test_ten_llama_steps(targets, once, report):
    row = next(row for row in targets("proven") if str(row) == "torch_llama_7b-70%")
    nodes, result, seconds, first, _, peak = once(
        lambda: alone(partial(end_to_end, row.graph(), 10), row.budget, 60)
    )
    report(
        f"ten Llama steps, {nodes:,} nodes: {result.status}, overhead {result.overhead:.3%}, "
        f"gap {result.gap:.3%}, first plan after {first:.2f} s, done in {seconds:.1f} s and {peak:.0f} MB"
    )
    assert result.overhead <= 0.01


def test_growth_of_a_transformer(once, report):
    runs = once(
        lambda: [alone(partial(ro.examples.transformer, layers), "50%", 30) for layers in (107, 1071, 3571)]
    )
    for nodes, result, seconds, first, idle, peak in runs:
        report(
            f"transformer of {nodes:,} nodes: first plan after {first:.3f} s, {result.status} with gap "
            f"{result.gap:.3%} after {seconds:.1f} s with {result.stats['variables']} variables, "
            f"{peak:.0f} MB of which {idle:.0f} before the graph"
        )
    small, *_, large = runs
    report(f"growth: first plan {large[3] / small[3]:.1f} times, memory {large[5] / small[5]:.1f} times")
    assert all(result.schedule for _, result, *_ in runs)
