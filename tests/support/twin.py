"""The simulator's rules again, in plain Python."""

from typing import NamedTuple


class Plain:
    """A graph as dictionaries, read through its public attributes alone."""

    def __init__(self, graph):
        self.order = list(graph.order)
        self.nodes = {node.id: node for node in graph.nodes}
        self.reads = {op: frozenset(u for u, v in graph.edges if v == op) for op in self.order}
        self.makes = {
            op: frozenset(n.id for n in graph.nodes if op in (n.id, n.produced_by)) for op in self.order
        }
        self.outputs = frozenset(node.id for node in graph.nodes if node.output)
        self.fixed_ram = graph.fixed_ram

    def size(self, tensors):
        return sum(self.nodes[tensor].cost_ram for tensor in tensors)

    def ram_during(self, op, resident):
        return self.fixed_ram + self.size(resident) + self.size(self.makes[op]) + self.nodes[op].workspace

    def may_start(self, op, done, reorder):
        earlier = self.order[: self.order.index(op)]
        if reorder:
            once = not self.nodes[op].recomputable
            earlier = [other for other in earlier if once and not self.nodes[other].recomputable]
        return all(other in done for other in earlier)


class Outcome(NamedTuple):
    bad_step: int | None
    cost: float
    timeline: list
    resident: set


def replay(graph, steps, budget=float("inf"), reorder=False):
    plain = Plain(graph)
    resident, stored, done = set(), set(), set()
    ram, cost, timeline, over = graph.fixed_ram, 0, [], None
    for number, (action, name) in enumerate(steps):
        node = plain.nodes.get(name)
        if node is None:
            possible = False
        elif action == "compute":
            possible = (
                name in plain.reads
                and plain.reads[name] <= resident
                and not plain.makes[name] <= resident
                and (node.recomputable if name in done else plain.may_start(name, done, reorder))
            )
        elif action == "page_in":
            possible = name in stored and name not in resident
        else:
            possible = name in resident
        if not possible:
            return Outcome(number if over is None else over, cost, timeline, resident)

        if action == "compute":
            timeline.append(ram + plain.size(plain.makes[name]) + node.workspace)
            ram += plain.size(plain.makes[name] - resident)
            resident |= plain.makes[name]
            done.add(name)
            cost += node.cost_cpu
        else:
            if action == "free":
                resident.remove(name)
                ram -= node.cost_ram
            elif action == "page_out":
                stored.add(name)
                cost += node.page_out_time or 0
            else:
                resident.add(name)
                ram += node.cost_ram
                cost += node.page_in_time or 0
            timeline.append(ram)
        if over is None and timeline[-1] > budget:
            over = number
    if over is None and (len(done) < len(plain.order) or not plain.outputs <= resident):
        over = len(timeline)
    return Outcome(over, cost, timeline, resident)
