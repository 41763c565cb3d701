"""Each constraint on two traced networks, set from the unconstrained plan so that this plan breaks it."""

from collections import Counter

import pytest

import remat_opt as ro
from remat_opt.constraints import Keep, Linear, Matching, MaxReruns, NeverPage, NeverRecompute, PhaseBudget

# Over PCIe these graphs page nothing, so NeverPage would not bind. This is 100 times as fast.
FAST = ro.Storage(read_bandwidth=2.5e12, write_bandwidth=2.5e12, seconds_per_cost=1e-9)


def commonest_kind(graph, counts):
    return Matching(kind=Counter(graph.node(node).extra["op"] for node in counts).most_common(1)[0][0])


def phase_at(share, graph, replay, first, last):
    """A share of what the plan's activations reach between two positions in the given order."""
    first, last = graph.order[first], graph.order[last]
    start, stop = (list(replay.schedule).index(("compute", node)) for node in (first, last))
    reached = int(replay.timeline[start : stop + 1].max()) - graph.fixed_ram
    return PhaseBudget(graph.fixed_ram + int(share * reached), first, last)


def binding(graph, replay):
    reruns, turn = replay.reruns, next(k for k, node in enumerate(graph.operations) if node.backward)
    sizes = {node.id: node.cost_ram for node in graph.operations}
    last = len(graph.order) - 1
    return {
        "NeverRecompute, the commonest kind": NeverRecompute(commonest_kind(graph, reruns)),
        "Keep, the commonest kind": Keep(commonest_kind(graph, reruns)),
        "Keep, every third that is rerun": Keep(list(reruns)[::3]),
        "MaxReruns, 90%": MaxReruns(int(0.9 * reruns.total())),
        "MaxReruns, 70%": MaxReruns(int(0.7 * reruns.total())),
        "MaxReruns, 40%": MaxReruns(int(0.4 * reruns.total())),
        "PhaseBudget, 80% in the forward pass": phase_at(0.8, graph, replay, 0, turn - 1),
        "PhaseBudget, 70% in its first half": phase_at(0.7, graph, replay, 0, turn // 2),
        "PhaseBudget, 70% in the later half of the backward pass": phase_at(
            0.7, graph, replay, (turn + last) // 2, last
        ),
        "Linear, 99% of the bytes rerun": Linear(
            sizes, at_most=0.99 * sum(sizes[v] * n for v, n in reruns.items())
        ),
        "Linear, 50% of the forward pass's later reruns": Linear(
            dict.fromkeys(later := graph.order[turn // 2 : turn], 1),
            at_most=sum(reruns[v] for v in later) // 2,
        ),
    }


@pytest.mark.parametrize("name", ["torch_gpt2_small", "torch_resnet50"])
def test_binding_constraints(name, targets, once, report):
    graph = next(row for row in targets("proven") if row.name == name).graph()
    plain, paged = ro.solve(graph, "60%"), ro.solve(graph, "60%", storage=FAST)
    cases = [(label, c, plain, None) for label, c in binding(graph, ro.simulate(graph, plain)).items()]
    page_outs = ro.simulate(graph, paged).page_outs
    cases.append(
        ("NeverPage, the commonest kind", NeverPage(commonest_kind(graph, page_outs)), paged, paged.storage)
    )

    results = once(
        lambda: [ro.solve(graph, "60%", constraints=[c], storage=s, time_limit=10) for _, c, _, s in cases]
    )
    for (label, constraint, free, _), result in zip(cases, results, strict=True):
        assert not ro.simulate(graph, free, constraints=[constraint]).valid
        cost = "" if result.cost is None else f" at {result.overhead:.3%} (gap {result.gap:.3%})"
        report(f"{name} ({free.overhead:.3%}), {label}: {result.status}{cost} in {result.seconds:.2f} s")
    assert {result.status for result in results} <= {"optimal", "infeasible"}
