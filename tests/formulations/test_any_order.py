"""The bound under `reorder`, with no heuristic to hide a false one."""

import math

import pytest

import remat_opt as ro
from remat_opt.formulations.any_order import AnyOrder
from remat_opt.io.sources import as_graph
from remat_opt.methods.assistance import NO_ASSISTANCE
from remat_opt.methods.milp import Milp
from tests.support.checks import assert_consistent, assert_sound
from tests.support.graphs import random_case
from tests.support.oracle import optimum
from tests.support.rules import random_constraints


def solve_alone(graph, budget, paging=False, **options):
    method = Milp(AnyOrder(paging=paging), assistance=NO_ASSISTANCE)
    return ro.solve(graph, budget, method, reorder=True, work_limit=0.5, **options)


@pytest.mark.parametrize("batch", range(2))
def test_no_bound_exceeds_exhaustive_search(batch):
    proofs = 0
    for seed in range(200 * batch, 200 * (batch + 1)):
        graph, budget = random_case(seed, operations=(5, 8))
        result, truth = solve_alone(graph, budget), optimum(graph, budget, reorder=True)
        assert_consistent(graph, result, truth)
        proofs += truth > graph.base_cost and result.status in ("optimal", "infeasible")
    assert proofs > 40


def test_nor_with_paging_or_constraints():
    for seed in range(150):
        graph, budget = random_case(seed, operations=(4, 6), paging=True)
        constraints, rules = random_constraints(graph, budget, seed)
        paging = seed % 3 == 0
        result = solve_alone(graph, budget, paging, constraints=constraints)
        assert_consistent(graph, result, optimum(graph, budget, reorder=True, paging=paging, rules=rules))


@pytest.mark.parametrize(("name", "budget"), [("resnet50", "50%"), ("unet", "60%"), ("transformer:6", "50%")])
def test_a_network_is_optimal_over_every_order(name, budget):
    graph = as_graph(f"example:{name}")
    given, free = (ro.solve(graph, budget, reorder=reorder, work_limit=20) for reorder in (False, True))
    assert (free.status, free.covers.order) == ("optimal", "any-order")
    assert graph.base_cost < free.lower_bound <= free.cost <= given.cost
    assert_sound(graph, free)


def test_a_large_graph_is_infeasible_in_every_order():
    # Each link is read on the way back, and cannot be made again.
    chain = ro.examples.chain(30)
    nodes = [ro.Node(node.id, 1, 1, recomputable=False) for node in chain.nodes]
    result = ro.solve(ro.Graph(nodes, chain.edges), 20, reorder=True, time_limit=math.inf)
    assert (result.status, result.covers.order) == ("infeasible", "any-order")
