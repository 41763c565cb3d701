"""The three named formulations on real graphs, as they are and with rows of a user's own."""

import time
from dataclasses import dataclass

import pyomo.environ as pyo
import pytest

import remat_opt as ro
from remat_opt.constraints import Keep, MaxReruns
from remat_opt.formulations import Checkmate
from remat_opt.formulations.staged import StagedModel

NETWORKS = ["mobilenet", "resnet50"]


def line(result, truth):
    return (
        f"{result.cost / truth.cost - 1:.3%} above the optimum, gap {result.gap:.3%}, found by "
        f"{result.found_by}, bound by {result.bound_by}, {result.seconds:.2f} s"
    )


@pytest.mark.parametrize("name", [*NETWORKS, "transformer:12"])
@pytest.mark.parametrize(("form", "most"), [("checkmate", 5e-4), ("offload", 5e-4), ("rounding", 2e-3)])
def test_as_they_are(name, form, most, once, report):
    graph, storage = ro.examples.load(name), "pcie" if form == "offload" else None
    result = once(lambda: ro.solve(graph, "50%", form, storage=storage, time_limit=20))
    truth = ro.solve(graph, "50%", storage=storage)
    report(f"{name}, {form}: {line(result, truth)}")
    assert (ro.simulate(graph, result).valid, truth.status) == (True, "optimal")
    assert result.cost <= truth.cost * (1 + most)
    assert form == "rounding" or result.gap < 1e-3


def cap_on_r(graph, block, reruns):
    most = int(0.85 * sum(reruns.values()))
    block.own = pyo.Constraint(expr=sum(x for (t, k), x in block.R.items() if t != k) <= most)
    return MaxReruns(most)


def row_on_s(graph, block, reruns):
    """The largest tensor that the free optimum reruns stays until its last read."""
    node = max(reruns, key=lambda x: graph.node(x).cost_ram)
    last = max(graph.operation_index(v) for u, v in graph.edges if u == node)
    held = [x for (t, i), x in block.S.items() if i == graph.tensor_index(node) and t <= last]
    block.own = pyo.Constraint(expr=sum(held) >= len(held))
    return Keep([node])


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("add_row", [cap_on_r, row_on_s])
def test_a_row_against_its_constraint(name, add_row, once, report):
    graph = ro.examples.load(name)
    reruns, started = ro.simulate(graph, ro.solve(graph, "50%")).reruns, time.perf_counter()
    model = ro.build_model(graph, "50%", "checkmate")
    constraint = add_row(graph, model.pyomo, reruns)
    result, seconds = once(lambda: model.solve(time_limit=60)), time.perf_counter() - started
    truth = ro.solve(graph, "50%", constraints=[constraint])
    report(f"{name}, {add_row.__name__}: {line(result, truth)}, {seconds:.1f} s with building")
    assert (ro.simulate(graph, result, constraints=[constraint]).valid, truth.status) == (True, "optimal")
    assert result.cost <= truth.cost * 1.001


@dataclass(frozen=True, kw_only=True)
class Slack(Checkmate):
    """One row that binds nothing, on the last few `stages`."""

    stages: int

    def build(self, block, problem):
        super().build(block, problem)
        m, count = StagedModel.of(block), problem.operation_count
        runs = [m.R[t, k] for t in range(max(0, count - self.stages), count) for k in range(t)]
        block.slack = pyo.Constraint(expr=pyo.quicksum(runs) <= len(runs))


@pytest.mark.parametrize("name", NETWORKS)
def test_a_subclass_with_a_slack_row(name, once, report):
    graph, forms = ro.examples.load(name), [Checkmate(), Slack(stages=3), Slack(stages=1000)]
    runs = once(lambda: [[ro.solve(graph, "50%", form) for _ in range(5)] for form in forms])
    plain, few, dense = (min(result.seconds for result in results) for results in runs)
    report(
        f"{name}: plain {plain:.3f} s; {few / plain:.1f} times with a slack row on 3 stages, "
        f"and {dense / plain:.1f} times ({dense:.2f} s) with one on all of R"
    )
    assert {result.status for results in runs for result in results} == {"optimal"}
