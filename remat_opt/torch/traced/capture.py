"""The forward and the backward pass as one graph, and what its nodes stand for."""

import operator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import fx

from remat_opt.torch.private.operators import operator_of, schema_of
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.origins import site_of
from remat_opt.torch.traced.sizes import Sizes, detach_sizes
from remat_opt.torch.traced.step import Outline, record

ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


@dataclass
class Joint:
    """The graph, and what its nodes stand for. Dictionaries go by position among the inputs or results."""

    module: fx.GraphModule
    inputs: list[fx.Node]
    results: list[fx.Node]
    updates: dict[int, fx.Node]  # new values of the buffers and arguments that the model changes
    snapshots: set[fx.Node]  # their old values, copied before the change
    tangents: dict[int, fx.Node]  # the gradients that arrive, whose nodes start the backward pass
    gradients: dict[int, fx.Node]
    outline: Outline
    sizes: Sizes
    compiled: dict[Any, Any] = field(default_factory=dict)  # segments, by their steps

    @cached_property
    def constants(self) -> dict[fx.Node, Any]:
        nodes = self.module.graph.find_nodes(op="get_attr")
        return {node: operator.attrgetter(str(node.target))(self.module) for node in nodes}

    @cached_property
    def feeds(self) -> dict[fx.Node, frozenset[int]]:
        """For each node that depends on arriving gradients, the results that they are for."""
        feeds = {node: frozenset([position]) for position, node in self.tangents.items()}
        for node in self.module.graph.nodes:
            if sources := [feeds[source] for source in node.all_input_nodes if source in feeds]:
                feeds.setdefault(node, frozenset().union(*sources))
        return feeds


def capture(call: Call, sizes: Sizes, *, loss_only: bool, keeps_kernels: bool = False) -> Joint:
    """With `loss_only`, a model that returns a "loss" entry is differentiated from that alone."""
    module, outline = record(call, sizes, loss_only=loss_only, keeps_kernels=keeps_kernels)
    graph = module.graph
    detach_sizes(graph)
    for alias in [node for node in graph.nodes if node.target in ALIASES]:
        alias.replace_all_uses_with(alias.all_input_nodes[0])
        graph.erase_node(alias)
    _correct_statistics(graph)
    inputs = list(graph.find_nodes(op="placeholder"))
    finals = graph.output_node().args[0][len(outline.differentiable) :][: len(inputs)]
    changed, snapshots = [], set()
    for position, (source, final) in enumerate(zip(inputs, finals, strict=True)):
        copy = None if isinstance(call.tensors[position], torch.nn.Parameter) else _copy_of(source)
        if final in (source, copy):
            if copy is not None:
                copy.replace_all_uses_with(source)
        elif copy is None or call.tensors[position].requires_grad:
            raise site_of(final).refusal(
                f"the code changes {call.name_of(position)} in place, though it is trained", "Change a clone"
            )
        else:
            changed.append(position)
            snapshots.add(copy)

    outputs = iter(graph.output_node().args[0])
    results, finals = [next(outputs) for _ in outline.differentiable], [next(outputs) for _ in inputs]
    tangents = {position: next(outputs) for position in outline.reached}
    gradients = {
        position: node for position, node in zip(outline.wanted, outputs, strict=True) if node is not None
    }
    updates = {position: finals[position] for position in changed}
    graph.output_node().args = ([*results, *updates.values(), *tangents.values(), *gradients.values()],)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or has_effect(node))
    return Joint(module, inputs, results, updates, snapshots, tangents, gradients, outline, sizes)


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def draws(node: fx.Node) -> bool:
    return operator_of(node.target).draws(node.args, node.kwargs)


def may_draw(node: fx.Node) -> bool:
    """A custom operation may draw random numbers without saying so."""
    return is_random(node) or getattr(node.target, "namespace", "aten") not in ("aten", "prims", "profiler")


def has_effect(node: fx.Node) -> bool:
    """A random operation moves the generator on, and others check or change something."""
    schema = schema_of(node.target)
    return may_draw(node) or (schema is not None and (schema.is_mutable or not schema.returns))


def _correct_statistics(graph: fx.Graph) -> None:
    """With float32 weights a normalisation's statistics are float32, which fake CPU kernels get wrong."""
    for node in graph.nodes:
        value = node.meta.get("val")
        if "_norm" in str(node.target) and "backward" not in str(node.target) and isinstance(value, tuple):
            if not any(source.meta["val"].dtype == torch.float32 for source in node.all_input_nodes):
                continue
            with value[0].fake_mode:
                node.meta["val"] = (value[0], *(statistic.float() for statistic in value[1:3]), *value[3:])
            for part in node.users:
                part.meta["val"] = node.meta["val"][part.args[1]]


def _copy_of(node: fx.Node) -> fx.Node:
    while node.target != torch.ops.aten.clone.default:
        node = next(iter(node.users))
    return node
