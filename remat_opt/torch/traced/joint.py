"""The forward and the backward pass as one graph, and what its nodes stand for."""

from collections import Counter
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from remat_opt.torch.private.operators import schema_of
from remat_opt.torch.tensors import Layout
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.origins import site_of
from remat_opt.torch.traced.sizes import SYMBOLIC, Sizes

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class Outline:
    """What a step's tensors stand for. Here and in `Joint`, an index is among the inputs or the results."""

    numbers: dict[int, Any]  # what it returns beside tensors, by its place among all that it returns
    differentiable: list[bool]  # by result
    roots: list[int]  # the results that take a gradient
    wanted: list[int]  # the inputs that need one


class Joint:
    def __init__(self, module: fx.GraphModule, outline: Outline, call: Call, sizes: Sizes) -> None:
        self.graph, self.outline, self.sizes = module.graph, outline, sizes
        self.inputs = list(self.graph.find_nodes(op="placeholder"))
        output, first = self.graph.output_node(), len(outline.differentiable)
        for node in list(self.graph.nodes):
            _tidy(node)
        finals = output.args[0][first:][: len(self.inputs)]
        copies = {i: self._copy_if_changed(call, i, final) for i, final in enumerate(finals)}
        self.snapshots = set(filter(None, copies.values()))  # the old values of the inputs that change
        self.results, rest = output.args[0][:first], iter(output.args[0][first + len(finals) :])
        self.updates = {i: finals[i] for i, copy in copies.items() if copy}  # their new values
        self.tangents = {i: next(rest) for i in outline.roots}  # the gradients that arrive
        self.gradients = {i: node for i, node in zip(outline.wanted, rest, strict=True) if node is not None}
        named = (self.updates, self.tangents, self.gradients)
        output.args = ([*self.results, *(node for nodes in named for node in nodes.values())],)
        self.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or has_effect(node))
        self.constants = {x: attrgetter(x.target)(module) for x in self.graph.find_nodes(op="get_attr")}
        # For each node that depends on arriving gradients, the results that they are for.
        self.feeds = {node: frozenset([position]) for position, node in self.tangents.items()}
        for node in self.graph.nodes:
            if sources := [self.feeds[source] for source in node.all_input_nodes if source in self.feeds]:
                self.feeds.setdefault(node, frozenset().union(*sources))
        self.compiled: dict[Any, Any] = {}  # segments, by their steps

    def _copy_if_changed(self, call: Call, position: int, final: fx.Node) -> fx.Node | None:
        """The copy that the model was given, if it wrote to it. Any other is taken out of the graph."""
        copy = source = self.inputs[position]
        given = call.tensors[position]
        while not isinstance(given, torch.nn.Parameter) and copy.target != torch.ops.aten.clone.default:
            copy = next(iter(copy.users))
        if final in (source, copy):
            copy.replace_all_uses_with(source)
            return None
        if copy is source or given.requires_grad or id(given) in call.read_ahead:
            use = "it reads a number from it" if id(given) in call.read_ahead else "it is trained"
            problem = f"the code changes {call.name_of(position)} in place, though {use}"
            raise site_of(final).refusal(problem, "Change a clone")
        return copy

    def require_apart(self, call: Call) -> None:
        """A trace treats its inputs as separate, so one would not see a change to another's memory."""
        spans = [*map(_span, call.tensors)] if self.updates else []
        sharers = Counter(storage for storage, _, _ in spans)
        for i, node in self.updates.items():
            own, start, stop = spans[i]
            if sharers[own] > 1 and sum(x == own and max(start, a) < min(stop, b) for x, a, b in spans) > 1:
                problem = f"the code changes {call.name_of(i)}, which shares memory with another tensor"
                raise site_of(node).refusal(problem, "Clone one of them")


def _span(x: torch.Tensor) -> tuple[int, int, int]:
    start = x.storage_offset() * x.element_size()
    return id(x.untyped_storage()), start, start + Layout.of(x).extent * x.element_size()


def _tidy(node: fx.Node) -> None:
    value, name = node.meta.get("val"), str(node.target)
    if node.target in _ALIASES:
        node.replace_all_uses_with(node.all_input_nodes[0])
        node.graph.erase_node(node)
    elif node.op == "call_function" and isinstance(value, SYMBOLIC):
        # A size is computed from the symbols, so that it keeps no tensor alive.
        node.target, node.args, node.kwargs, node.meta["size"] = int, (), {}, value
    elif "_norm" in name and "backward" not in name and isinstance(value, tuple):
        # With float32 weights a normalisation's statistics are float32, which fake CPU kernels get wrong.
        is_single = any(source.meta["val"].dtype == torch.float32 for source in node.all_input_nodes)
        with value[0].fake_mode:
            node.meta["val"] = (value[0], *(x.float() if is_single else x for x in value[1:3]), *value[3:])
        for part in node.users:
            part.meta["val"] = node.meta["val"][part.args[1]]


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def may_draw(node: fx.Node) -> bool:
    """A custom operation may draw random numbers without saying so."""
    return is_random(node) or getattr(node.target, "namespace", "aten") not in ("aten", "prims", "profiler")


def has_effect(node: fx.Node) -> bool:
    """A random operation moves the generator on, and others check or change something."""
    schema = schema_of(node.target)
    return may_draw(node) or (schema is not None and (schema.is_mutable or not schema.returns))
