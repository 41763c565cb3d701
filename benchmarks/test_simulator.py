"""The simulator against its plain Python twin."""

import time

import remat_opt as ro
from tests.support import twin


def test_a_million_steps(benchmark, report):
    graph = ro.examples.chain(8)
    plan = list(ro.solve(graph, "100%").schedule)
    schedule = ro.Schedule(plan * (10**6 // len(plan) + 1))
    steps = list(schedule)
    replay = benchmark(ro.simulate, graph, schedule)
    seconds = benchmark.stats["median"]
    start = time.perf_counter()
    outcome = twin.replay(graph, steps)
    ratio = (time.perf_counter() - start) / seconds
    report(f"simulator: {len(steps):,} steps in {seconds * 1e3:.1f} ms, {ratio:.0f} times the twin")
    assert replay.valid
    assert replay.timeline.tolist() == outcome.timeline
