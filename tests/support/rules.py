"""The constraints again, in plain Python, and random ones in both forms."""

import random
from dataclasses import dataclass, field

from remat_opt.constraints import Keep, Linear, MaxReruns, NeverPage, NeverRecompute, PhaseBudget
from tests.support import twin


@dataclass
class PlainRules:
    caps: list = field(default_factory=list)  # ({("compute" or "page_out", id): whole weight}, limit)
    kept: set = field(default_factory=set)
    phases: list = field(default_factory=list)  # (bytes, id, id)

    def unspent(self):
        return tuple(limit for _, limit in self.caps)

    def spend(self, left, action, name):
        """What is left after a rerun or a page-out, or None if that is too little."""
        left = tuple(
            rest - weights.get((action, name), 0) for rest, (weights, _) in zip(left, self.caps, strict=True)
        )
        return left if all(rest >= 0 for rest in left) else None

    def may_free(self, plain, tensor, done):
        is_awaited = tensor in plain.outputs or any(
            tensor in plain.reads[op] for op in plain.order if op not in done
        )
        return not (tensor in self.kept and is_awaited)

    def budget(self, budget, done, first_run=None):
        for limit, first, last in self.phases:
            if first_run in (first, last) or (first in done) != (last in done):
                budget = min(budget, limit)
        return budget

    def are_kept_by(self, graph, steps):
        plain, left, done = twin.Plain(graph), self.unspent(), set()
        timeline = twin.replay(graph, steps, reorder=True).timeline
        for (action, name), ram in zip(steps, timeline, strict=True):
            is_first = action == "compute" and name not in done
            left = left if is_first else self.spend(left, action, name)
            if left is None or ram > self.budget(ram, done, name if is_first else None):
                return False
            if action == "free" and not self.may_free(plain, name, done):
                return False
            done |= {name} if is_first else set()
        return True


def random_constraints(graph, budget, seed):
    """One to three constraints, and the same as `PlainRules`."""
    rng, constraints, rules = random.Random(seed), [], PlainRules()
    plain, operations, tensors = twin.Plain(graph), list(graph.order), [node.id for node in graph.nodes]

    def some(names):
        return rng.sample(names, rng.randint(1, len(names) // 2 + 1))

    def ones(action, names):
        return {(action, name): 1 for name in names}

    for kind in rng.sample(range(7), rng.randint(1, 3)):
        if kind == 0:
            constraints.append(NeverRecompute(names := some(operations)))
            rules.caps.append((ones("compute", names), 0))
        elif kind == 1:
            constraints.append(NeverPage(names := some(tensors)))
            rules.caps.append((ones("page_out", names), 0))
        elif kind == 2:
            constraints.append(Keep(names := some(tensors)[:2]))
            rules.kept.update(names)
        elif kind == 3:
            names = rng.choice([None, some(operations)])
            constraints.append(MaxReruns(count := rng.randint(0, 3), names))
            rules.caps.append((ones("compute", names or operations), count))
        elif kind == 4:
            constraints.append(MaxReruns(1, each=True))
            rules.caps += [(ones("compute", [name]), 1) for name in operations]
        elif kind == 5:
            first, last = sorted(rng.choices(operations, k=2), key=operations.index)
            inside = operations[operations.index(first) : operations.index(last) + 1]
            floor = max(plain.ram_during(op, plain.reads[op]) for op in inside)
            limit = min(budget, floor + plain.size(name for name in tensors if rng.random() < 0.2))
            constraints.append(PhaseBudget(limit, first, last))
            rules.phases.append((limit, first, last))
        else:
            reruns, page_outs = (
                {name: rng.randint(0, 4) for name in some(names)} for names in (operations, tensors)
            )
            limit, unit = rng.randint(0, 6), rng.choice([1, 0.1, 1e9])
            scaled = (
                {name: weight * unit for name, weight in weights.items()} for weights in (reruns, page_outs)
            )
            constraints.append(Linear(*scaled, at_most=limit * unit))
            weights = {("compute", n): w for n, w in reruns.items()} | {
                ("page_out", n): w for n, w in page_outs.items()
            }
            rules.caps.append((weights, limit))
    return constraints, rules
