"""The part of autograd's graph that one step built."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from remat_opt.torch.private.autograd import sequence_number
from remat_opt.torch.tape.saved import Saved

Node = Any
Edge = tuple[Node, int]

_LEAF = 2**64 - 1  # the sequence number of a node that stores a gradient


class AutogradGraph:
    """Nodes go by their sequence number, counted from the start of the step.

    `roots` are the tensors that gradients will arrive for: the results, and any other surviving tensor that
    they do not depend on, such as an auxiliary loss.
    """

    def __init__(
        self, start: int, results: Sequence[torch.Tensor], survivors: Sequence[torch.Tensor]
    ) -> None:
        self.start = start
        self.nodes: dict[int, Node] = {}
        self.edges: dict[int, tuple[Edge, ...]] = {}
        self.roots = [x for x in {id(x): x for x in results}.values() if self.number(x.grad_fn) is not None]
        self.walk([x.grad_fn for x in self.roots])
        others = [(number, x) for x in survivors if (number := self.number(x.grad_fn)) is not None]
        for number, tensor in sorted(others, key=lambda pair: -pair[0]):
            if number not in self.nodes:
                self.roots.append(tensor)
                self.walk([tensor.grad_fn])

    def number(self, node: Node) -> int | None:
        """None for a node that is not the step's."""
        sequence = _LEAF if node is None else sequence_number(node)
        return sequence - self.start if self.start <= sequence < _LEAF else None

    def walk(self, pending: list[Node]) -> None:
        nodes, start = self.nodes, self.start
        while pending:
            node = pending.pop()
            sequence = _LEAF if node is None else sequence_number(node)
            if start <= sequence < _LEAF and sequence - start not in nodes:
                nodes[sequence - start] = node
                edges = self.edges[sequence - start] = node.next_functions
                pending += [target for target, _ in edges]

    def forget(self) -> None:
        """Its nodes' Python objects, which make room for the plan's."""
        self.nodes, self.edges = {}, {}

    def ranked(self) -> list[Node]:
        """A trial uses up numbers, so it is by their order that two steps' nodes correspond."""
        return [self.nodes[number] for number in sorted(self.nodes)]

    def key(self) -> tuple[Any, ...]:
        """Equal for steps that have the same tape and the same backward pass."""
        ranks: dict[int | None, int] = {number: rank for rank, number in enumerate(sorted(self.nodes))}
        wanted = [target is not None for edges in self.edges.values() for target, _ in edges]
        roots = [ranks[self.number(x.grad_fn)] for x in self.roots]
        return tuple(map(ranks.get, self.nodes)), tuple(wanted), tuple(roots)

    def in_order(self) -> Iterator[int]:
        """As the engine runs them: of the nodes whose gradients are complete, the latest."""
        targets = {
            number: [found for target, _ in edges if (found := self.number(target)) is not None]
            for number, edges in self.edges.items()
        }
        waiting = Counter(target for each in targets.values() for target in each)
        ready = sorted(-number for number in self.nodes if not waiting[number])
        while ready:
            number = -heapq.heappop(ready)
            yield number
            for target in targets[number]:
                waiting[target] -= 1
                if not waiting[target]:
                    heapq.heappush(ready, -target)

    def saved_by(self, saved: Sequence[Saved]) -> dict[int | None, list[Saved]]:
        """Under None are those of nodes that no root reaches."""
        owners: dict[int | None, list[Saved]] = defaultdict(list)
        for each in saved:
            owners[self._owner(each.sequence - 1 - self.start)].append(each)
        return owners

    def _owner(self, number: int) -> int | None:
        if number in self.nodes:
            return number
        # An operation in place on a view hides its node in a neighbouring one.
        for near in (number + 1, number + 2, number - 1, number - 2):
            if near in self.nodes and self.nodes[near].name().endswith("CopySlices"):
                return near
        return None
