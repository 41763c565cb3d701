"""Graphs for the tests."""

import dataclasses
import random

import remat_opt as ro
from tests.support.twin import Plain

# Optima by exhaustive search, by (length, budget).
CHAIN_OPTIMA = {(4, 3): 15, (4, 4): 11, (4, 5): 10, (4, 6): 9}
CHAIN_OPTIMA |= {(8, budget): cost for budget, cost in enumerate((45, 26, 22, 21, 20, 19, 18, 17), start=3)}


def small(sizes, reads, outputs="", **options):
    """From {name: size} and {name: the one-letter names it reads}; every cost is 1."""
    nodes = [ro.Node(name, 1, size, output=name in outputs) for name, size in sizes.items()]
    return ro.Graph(nodes, [(u, v) for v, inputs in reads.items() for u in inputs], **options)


def altered(graph, **attributes):
    """The graph with attributes set on every node."""
    nodes = [dataclasses.replace(node, **attributes) for node in graph.nodes]
    return ro.Graph(nodes, graph.edges, fixed_ram=graph.fixed_ram, seconds_per_cost=graph.seconds_per_cost)


def random_graph(seed, operations=(5, 8), paging=False):
    """Every feature of the format, with sizes and costs of wildly mixed magnitudes on some seeds."""
    rng = random.Random(seed)
    size = rng.choice(
        [
            lambda: rng.randint(1, 6),
            lambda: rng.choice([4, 10**10, 10**10, 10**10 + 4, 3 * 10**9]),
            lambda: rng.choice([0, 4, rng.randint(10**9, 10**10), rng.randint(10**9, 10**10)]),
        ]
    )
    unit = rng.choice([1e-9, 1e12])
    cost = rng.choice(
        [
            lambda: rng.randint(0, 9),
            lambda: rng.uniform(0.1, 1) * unit,
            lambda: rng.choice([0, 10 ** rng.uniform(-9, 12), 10 ** rng.uniform(-9, 12)]),
        ]
    )

    def tensor(name, cost_cpu, **attributes):
        if paging:
            attributes |= {"page_in_time": cost(), "page_out_time": cost()}
        return ro.Node(name, cost_cpu, size(), output=rng.random() < 0.07, **attributes)

    nodes, edges, count = [], [], rng.randint(*operations)
    for index in range(count):
        name = f"op{index}"
        if nodes:
            # Like a training step, late operations tend to read early tensors.
            mirror = nodes[min(count - 1 - index, len(nodes) - 1)]
            picks = [(nodes[-1], 0.85), (mirror, 0.7), (rng.choice(nodes), 0.25)]
            edges += [(node.id, name) for node, chance in picks if rng.random() < chance]
        workspace = size() if rng.random() < 0.2 else 0
        nodes.append(
            tensor(
                name,
                cost(),
                workspace=workspace,
                recomputable=rng.random() > 0.12,
                backward=2 * index >= count,
            )
        )
        if rng.random() < 0.15:
            nodes.append(tensor(f"{name}.1", 0, produced_by=name))
    return ro.Graph(nodes, edges, fixed_ram=rng.choice([0, 0, size()]))


def wide_case(seed):
    """Sizes over nine orders of magnitude, and a budget that some set of tensors fills to the byte."""
    rng = random.Random(seed)
    graph, _ = random_case(seed, operations=(6, 8))
    nodes = [
        dataclasses.replace(node, cost_ram=int(10 ** rng.uniform(0.5, 9.5)), workspace=0)
        for node in graph.nodes
    ]
    graph = ro.Graph(nodes, graph.edges)
    plain = Plain(graph)
    floor = max(plain.ram_during(op, plain.reads[op]) for op in plain.order)
    return graph, floor + plain.size(name for name in plain.nodes if rng.random() < 0.15)


def random_case(seed, **options):
    """A graph with room to plan, and a budget within a byte of what some set of its tensors needs."""
    rng = random.Random(seed)
    while True:
        graph = random_graph(rng.random(), **options)
        plain = Plain(graph)
        floor = max(plain.ram_during(op, plain.reads[op]) for op in plain.order)
        for _ in range(20):
            op = rng.choice(plain.order)
            others = {name for name in plain.nodes if rng.random() < 0.3} - plain.makes[op]
            threshold = plain.ram_during(op, plain.reads[op] | others)
            if floor <= threshold < graph.base_peak:
                return graph, max(0, threshold + rng.choice([-1, 0, 0, 1]))
