"""Predicting the backward pass from autograd's graph, before it runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from remat_opt.torch.devices import block_bytes
from remat_opt.torch.planning.records import JOINED, Backward, Point
from remat_opt.torch.private.autograd import expected_gradients, post_accumulate_hooks
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.runtime.slots import Name
from remat_opt.torch.signatures import dense_strides, is_laid_out_like
from remat_opt.torch.state import is_pageable
from remat_opt.torch.tape.autograd_graph import AutogradGraph, Node
from remat_opt.torch.tape.gradients import NodeCall, NodeCost, has_no_effects, options_of
from remat_opt.torch.tape.saved import Saved
from remat_opt.torch.tensors import Layout


class _Gradient(NamedTuple):
    storage: int
    layout: Layout


# The cost of a node, and whether it is only a guess.
Pricing = Callable[[Node, NodeCall, Sequence[Saved]], tuple[NodeCost, bool]]


class Storing(NamedTuple):
    """Which parameters need no room for a new gradient."""

    is_sharded: bool  # none does, since FSDP's buffers are counted apart
    adds_to_existing: bool  # those that have one
    hooks_free: bool  # those whose hook takes the optimizer's step
    may_page: bool = False  # perhaps those that can be paged


class Predictor:
    def __init__(
        self,
        graph: AutogradGraph,
        price: Pricing,
        layer_of: Callable[[int], str],
        device: torch.device,
        storing: Storing,
        call_of: Callable[[int], int] | None = None,
    ) -> None:
        """With `call_of`, which tells the forward call of a node, each call's nodes become one point."""
        self._call_of, self._latest_call = call_of, -1
        self._graph, self._price, self._layer_of, self._device = graph, price, layer_of, device
        self._is_sharded, self._adds, self._hooks_free, self._may_page = storing
        self._ranks = {number: rank for rank, number in enumerate(sorted(graph.nodes))}
        self._backward = Backward()
        self._waiting: dict[Node, dict[int, _Gradient]] = {}
        self._layouts: dict[Node, list[Layout | None]] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._uses = Counter(target for edges in graph.edges.values() for target, _ in edges)

    def predict(self, saved: Sequence[Saved]) -> Backward:
        graph, backward = self._graph, self._backward
        for root in graph.roots:
            layout = self._expected(root.grad_fn, root.output_nr)
            if layout is not None:
                backward.arriving.append(self._allocate_for(layout))
                gradient = _Gradient(backward.arriving[-1], layout)
                self._waiting.setdefault(root.grad_fn, {})[root.output_nr] = gradient
        owners = graph.saved_by(saved)
        backward.unreached = set(_unpacked(owners.get(None, ())))
        for number in graph.in_order():
            self._run(number, graph.nodes[number], owners.get(number, ()))
        backward.stored |= {x.storage for slots in self._waiting.values() for x in slots.values()}
        return backward

    def _run(self, number: int, node: Node, saved: Sequence[Saved]) -> None:
        slots, edges, sizes = self._waiting.pop(node, {}), self._graph.edges[number], self._backward.sizes
        incoming = [slots.get(slot) for slot in range(len(self._inputs_of(node)))]
        arriving = tuple([x and x.layout for x in incoming])
        leaving = tuple([None if target is None else self._expected(target, slot) for target, slot in edges])
        call = NodeCall(node.name(), options_of(node), arriving, tuple(map(_layout, saved)), leaving)
        del self._layouts[node]
        idle = NodeCost(0, 0, 0, [], [None] * len(edges))
        cost, is_guess = self._price(node, call, saved) if slots else (idle, False)
        first = len(sizes)
        sizes += cost.sizes
        reads = [x.storage for x in slots.values()]
        own, passed = set(reads), set()
        for (target, slot), found in zip(edges, cost.gradients, strict=True):
            if found is not None:
                source, layout = found
                viewed = incoming[-1 - source] if source < 0 else None
                storage = first + source if viewed is None else viewed.storage
                passed.add(storage)
                self._deliver(target, slot, _Gradient(storage, layout), reads)
            self._uses[target] -= 1
            if target is not None and not self._uses[target] and hasattr(target, "variable"):
                self._store(target, reads)
            elif found is not None and self._is_pageable(getattr(target, "variable", None)):
                self._backward.partial.add(self._waiting[target][slot].storage)
        unpacked = _unpacked(saved)
        if len(sizes) > first or unpacked or cost.workspace or is_guess:
            # The engine frees what came in before it sums what goes out.
            live = self._live_gradients()
            made, summed = sum(cost.sizes), sum(sizes[first + len(cost.sizes) :])
            freed = sum(sizes[x] for x in own - passed - live)
            makes = [x for x in range(first, len(sizes)) if x in live or x in self._backward.stored]
            workspace = made + max(cost.workspace, summed - freed) - sum(sizes[x] for x in makes)
            earlier = [x for x in dict.fromkeys(reads) if x < first]
            ordinals = [x.ordinal for x in saved if x.slot is not None]
            name = self._name(number, call.name)
            figures = self._ranks[number], name, cost.seconds, cost.launch, max(0, workspace)
            kind = not has_no_effects(node), call if is_guess else None
            point = Point(*figures, unpacked, ordinals, earlier, makes, *kind)
            self._add(
                point,
                -1 if self._call_of is None or any(kind) else self._call_of(number + self._graph.start),
                live,
            )

    def _add(self, point: Point, call: int, live: set[int]) -> None:
        points, sizes = self._backward.points, self._backward.sizes
        if call == self._latest_call >= 0:
            first = points.pop()
            held = sum(sizes[x] for x in first.makes)
            peak = held + max(first.workspace, point.workspace + sum(sizes[x] for x in point.makes))
            makes = [x for x in (*first.makes, *point.makes) if x in live or x in self._backward.stored]
            point = first._replace(
                name=(first.name[0], first.name[1].removesuffix(JOINED) + JOINED, first.name[2]),
                seconds=first.seconds + point.seconds,
                launch=first.launch + point.launch,
                workspace=peak - sum(sizes[x] for x in makes),
                slots=[*dict.fromkeys(first.slots + point.slots)],
                saved=first.saved + point.saved,
                reads=[x for x in dict.fromkeys(first.reads + point.reads) if x not in first.makes],
                makes=makes,
            )
        points.append(point)
        self._latest_call = call

    def _live_gradients(self) -> set[int]:
        return {x.storage for slots in self._waiting.values() for x in slots.values()}

    def _deliver(self, target: Node, slot: int, gradient: _Gradient, reads: list[int]) -> None:
        """A second gradient for one slot is added to the first, out of place at worst."""
        slots = self._waiting.setdefault(target, {})
        if slot in slots:
            reads.append(slots[slot].storage)
            layout = slots[slot].layout
            if layout.extent != torch.Size(layout.shape).numel():
                layout = layout._replace(strides=dense_strides(layout.shape))
            gradient = _Gradient(self._allocate_for(layout), layout)
        slots[slot] = gradient

    def _store(self, target: Node, reads: list[int]) -> None:
        """A leaf takes over its gradient, or copies one that is shared or is laid out unlike it."""
        gradient, leaf = self._waiting.pop(target, {}).get(0), target.variable
        if gradient is None:
            return
        reads.append(gradient.storage)
        is_parameter = isinstance(leaf, torch.nn.Parameter)
        if is_parameter and (self._is_sharded or (self._adds and leaf.grad is not None)):
            return
        storage = gradient.storage
        is_shared = storage in self._backward.stored or storage in self._live_gradients()
        is_whole = self._backward.sizes[storage] >= leaf.numel() * leaf.element_size()
        is_alike = leaf.layout != torch.strided or is_laid_out_like(gradient.layout, Layout.of(leaf))
        if is_shared or (is_whole and not is_alike) or 0 in gradient.layout.strides:
            storage = self._allocate_for(gradient.layout)
        if not (self._hooks_free and post_accumulate_hooks(leaf)):
            self._backward.stored.add(storage)
            if self._is_pageable(leaf):
                self._backward.pageable.add(storage)

    def _is_pageable(self, leaf: object) -> bool:
        return self._may_page and isinstance(leaf, torch.nn.Parameter) and is_pageable(leaf, self._device)

    def _allocate_for(self, layout: Layout) -> int:
        size = torch.Size(layout.shape).numel() * layout.dtype.itemsize
        self._backward.sizes.append(block_bytes(size, layout.device) * (layout.device == self._device))
        return len(self._backward.sizes) - 1

    def _expected(self, node: Node, slot: int) -> Layout | None:
        return self._inputs_of(node)[slot]

    def _inputs_of(self, node: Node) -> list[Layout | None]:
        if node not in self._layouts:
            self._layouts[node] = [_dense(metadata) for metadata in expected_gradients(node)]
        return self._layouts[node]

    def _name(self, number: int, operator: str) -> Name:
        key = self._layer_of(number + self._graph.start), operator.rpartition("::")[2]
        self._counts[key] += 1
        return (*key, self._counts[key] - 1)


def _unpacked(saved: Sequence[Saved]) -> list[int]:
    return list(dict.fromkeys([x.slot.number for x in saved if x.slot is not None]))


def _layout(saved: Saved) -> Layout | None:
    layout = saved.layout or (Layout.of(saved.tensor) if is_plain(saved.tensor) else None)
    return layout and layout._replace(offset=0)


def _dense(metadata: Node) -> Layout | None:
    """None for a result that has no gradient, or no plain shape."""
    try:
        shape = tuple(metadata.shape)
        if metadata.is_nested_tensor:
            return None
        return Layout(metadata.dtype, shape, dense_strides(shape), 0, metadata.device)
    except (RuntimeError, TypeError):
        return None
