"""The planner on the built-in graphs, so that it needs no other file."""

import time
from statistics import median

import remat_opt as ro

NETWORKS = ("vgg16", "mobilenet", "resnet50", "transformer:12", "transformer-7b", "lstm:32")


def percent(result, cost):
    return "-" if cost is None else f"{100 * (cost / result.base_cost - 1):.2f}"


def test_any_order(once, report):
    cases = [(ro.examples.load(name), budget) for name in NETWORKS for budget in ("90%", "70%")]
    free = once(lambda: [ro.solve(*case, reorder=True, time_limit=10) for case in cases])
    proven = [result.seconds for result in free if result.status in ("optimal", "infeasible")]
    report(f"any order: {len(proven)} of {len(cases)} proven, median {median(proven):.2f} s")


def test_channels(once, report):
    def row(name):
        graph = ro.examples.load(name)
        plain, blocking, one, two, ideal = (
            ro.solve(graph, "50%", time_limit=10, **rules)
            for rules in (
                {},
                {"storage": "pcie"},
                {"storage": "pcie", "channels": 1},
                {"storage": "pcie", "channels": 2},
                {"storage": "pcie", "overlap": True},
            )
        )
        costs = plain.cost, blocking.cost, one.cost, two.cost, two.lower_bound, ideal.one_channel_time
        return f"| `{name}` | {' | '.join(percent(plain, cost) for cost in costs)} |"

    for line in once(
        lambda: [row(name) for name in ("resnet50", "unet", "transformer:12", "transformer-7b")]
    ):
        report(line)


def test_addresses(once, report):
    def place(name):
        graph = ro.examples.load(name)
        plan = ro.solve(graph, "80%", time_limit=10)
        start = time.perf_counter()
        placement = ro.place(graph, plan)
        return time.perf_counter() - start, placement.size / (placement.plan.peak_ram - graph.fixed_ram) - 1

    seconds, holes = zip(
        *once(lambda: [place(name) for name in (*NETWORKS, "edge-vgg", "edge-resnet")]), strict=True
    )
    report(
        f"addresses: at most {max(holes):.3%} above the peak, "
        f"median {median(seconds):.3f} s, longest {max(seconds):.2f} s"
    )
