"""Saying what makes a step's least budget, and which option would lower it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph, Node, numbered
from remat_opt.engine.counting import fullest_moment
from remat_opt.studies.least_memory import min_memory
from remat_opt.torch.private.autograd import post_accumulate_hooks
from remat_opt.torch.settings import Settings
from remat_opt.torch.splitting import Splitter

_LAYERS_SHOWN = 4
_SECONDS, _GAP = 1.5, 0.02  # for each figure
_FOR_CHUNKS, _ROUNDING = 0.25, 0.005
_WORTH_NAMING = 0.95  # of the floor


def explain_floor(graph: Graph, settings: Settings, splitter: Splitter) -> str:
    floor, resident = fullest_moment(graph)
    by_layer: Counter[str] = Counter()
    for tensor in resident:
        node, maker = graph.nodes[tensor], graph.operations[numbered(graph).producer[tensor]]
        kind = "gradients" if node.backward else "results" if node.output else "activations"
        layer = maker.extra.get("layer")
        if not layer and splitter.is_logits(node.cost_ram):  # the loss's own, which no layer makes
            what = "gradients of logits" if node.backward else "logits"
        else:
            what = f"{kind} of {layer or 'the top module'}"
        by_layer[what] += node.cost_ram
    shown = by_layer.most_common(_LAYERS_SHOWN)
    parts = [f"{format_bytes(graph.fixed_ram)} of parameters, inputs and reserves"]
    parts += [f"{format_bytes(size)} of {what}" for what, size in shown if size]
    if rest := floor - graph.fixed_ram - sum(size for _, size in shown):
        parts.append(f"{format_bytes(rest)} of other tensors and workspace")
    remedies = []
    for option, change, spare in _options(settings, splitter):
        nodes = map(change, graph.nodes)
        lighter = Graph(nodes, graph.edges, fixed_ram=graph.fixed_ram, seconds_per_cost=1.0)
        if fullest_moment(lighter)[0] < _WORTH_NAMING * floor:
            least = min_memory(lighter, time_limit=_SECONDS, gap=_GAP).peak_ram
            least += int(spare * (least - graph.fixed_ram) + _ROUNDING * least)
            remedies.append(f" {option} would need about {format_bytes(least)}.")
    return f"At its fullest the step cannot do without {', '.join(parts)}.{''.join(remedies)}"


def advice_on_start(kept: int, parameters: Iterable[Any], settings: Settings) -> str:
    """`kept` are the bytes of gradients from earlier steps."""
    advice = ['The budget "min" finds one that works.']
    if kept:
        advice.append(f"The gradients of earlier steps take {format_bytes(kept)} until zero_grad frees them.")
    if settings.optimizer_in_backward and not any(map(post_accumulate_hooks, parameters)):
        advice.append(
            "optimizer_in_backward=True saves nothing, since no parameter has a post-accumulate hook."
        )
    return " ".join(advice)


def _options(settings: Settings, splitter: Splitter) -> Iterator[tuple[str, Callable[[Node], Node], float]]:
    """Each with what it would do to a node, and the share that it adds to what is left."""

    def in_chunks(node: Node) -> Node:
        size, workspace = (
            0 if splitter.is_logits(x) or splitter.is_wide(x) else x for x in (node.cost_ram, node.workspace)
        )
        return replace(node, cost_ram=size, workspace=workspace)

    if settings.split is False:
        yield "Leaving out split=False", in_chunks, _FOR_CHUNKS
    if not settings.optimizer_in_backward:
        option = "Stepping the optimizer in gradient hooks, with optimizer_in_backward=True,"
        yield option, lambda node: replace(node, output=node.output and not node.backward), 0
    option = "Keeping only the loss, with no logits, cache or other result,"
    yield option, lambda node: replace(node, output=node.output and node.backward), 0
