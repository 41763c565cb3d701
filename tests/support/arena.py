"""A placement run on a model of memory, from its JSON form and the graph's public attributes alone."""

import random
from collections import defaultdict

import remat_opt as ro
from tests.support import twin


def as_plan(steps, budget=None):
    return ro.Result(status="feasible", budget=budget, schedule=ro.Schedule(steps))


def random_plan(graph, seed):
    """A valid schedule that frees, reruns and pages at random."""
    rng, plain = random.Random(seed), twin.Plain(graph)
    steps, resident, stored = [], set(), set()

    def run(op):
        for tensor in sorted(plain.reads[op]):
            fetch(tensor)
        steps.append(("compute", op))
        resident.update(plain.makes[op])

    def maker(tensor):
        return plain.nodes[plain.nodes[tensor].produced_by or tensor]

    def fetch(tensor):
        if tensor not in resident and tensor in stored:
            steps.append(("page_in", tensor))
            resident.add(tensor)
        elif tensor not in resident:
            run(maker(tensor).id)

    for op in plain.order:
        run(op)
        for tensor in sorted(resident):
            if rng.random() < 0.15:
                steps.append(("page_out", tensor))
                stored.add(tensor)
            if rng.random() < 0.4 and (tensor in stored or maker(tensor).recomputable):
                steps.append(("free", tensor))
                resident.remove(tensor)
    for tensor in sorted(plain.outputs):
        fetch(tensor)
    return as_plan(steps)


def assert_runs_in_arena(graph, placement):
    """Every step finds what it reads where it was put, and writes on nothing that is live."""
    record = placement.to_dict()
    nodes, reads, makes = {node.id: node for node in graph.nodes}, defaultdict(set), defaultdict(list)
    for source, target in graph.edges:
        reads[target].add(source)
    for node in graph.nodes:
        makes[node.id if node.produced_by is None else node.produced_by].append(node.id)
    resident, stored, blocks, top = {}, {}, [], 0

    def take(step, tensor, offset, size, beside):
        nonlocal top
        assert offset >= 0
        assert offset % placement.alignment == 0
        assert all(min(offset + size, end) <= max(offset, start) for start, end in beside), (step, tensor)
        beside.append((offset, offset + size))
        blocks.append((step, tensor, offset))
        top = max(top, offset + size)

    steps = record["steps"]
    assert [(step["action"], step["node"]) for step in steps] == list(placement.plan.schedule)
    for number, step in enumerate(steps):
        name, action = step["node"], step["action"]
        live = [(offset, offset + nodes[tensor].cost_ram) for tensor, offset in resident.items()]
        if action == "compute":
            assert dict(map(tuple, step["inputs"])) == {tensor: resident[tensor] for tensor in reads[name]}
            assert [tensor for tensor, _ in step["results"]] == makes[name]
            for tensor, offset in step["results"]:
                take(number, None if tensor in resident else tensor, offset, nodes[tensor].cost_ram, live)
                resident.setdefault(tensor, offset)
            if nodes[name].workspace:
                take(number, None, step["workspace"], nodes[name].workspace, live)
        elif action == "free":
            assert resident.pop(name) == step["offset"]
        elif action == "page_out":
            assert resident[name] == step["offset"]
            assert stored.setdefault(name, step["storage_offset"]) == step["storage_offset"]
        else:
            assert stored[name] == step["storage_offset"]
            take(number, name, step["offset"], nodes[name].cost_ram, live)
            resident[name] = step["offset"]

    assert resident.keys() >= {node.id for node in graph.nodes if node.output}
    assert blocks == list(placement.blocks)
    assert top == placement.size
    end = 0
    for offset, size in sorted((offset, nodes[tensor].cost_ram) for tensor, offset in stored.items()):
        assert offset >= end or not size
        end = max(end, offset + size)
    assert end == placement.storage_size
    assert placement.budget is None or placement.size + graph.fixed_ram <= placement.budget
