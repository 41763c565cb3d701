"""Saying what makes a step's least budget, and what would lower it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from remat_opt._support.units import Budget, format_bytes
from remat_opt.core.graph import Graph, Node
from remat_opt.engine.counting import fullest_moment
from remat_opt.studies.least_memory import min_memory
from remat_opt.torch.planning.fitting import followable
from remat_opt.torch.planning.lowering import TURN
from remat_opt.torch.planning.usage import table, uses_at_peak
from remat_opt.torch.private.autograd import post_accumulate_hooks
from remat_opt.torch.settings import Settings
from remat_opt.torch.splitting import Splitter, with_nodes, without_wide_values
from remat_opt.torch.state import PAGED_STATE

_LAYERS_SHOWN = 3
_SECONDS, _GAP = 1.5, 0.02  # for each figure
_FOR_CHUNKS, _ROUNDING = 0.25, 0.005
_WORTH_SPLITTING = 0.05  # of what the floor holds beyond `fixed_ram`
_MOSTLY = 0.5
_WORTH_NAMING = 0.95  # of the floor


def explain_floor(
    graph: Graph,
    budget: Budget,
    parts: Mapping[str, int],
    remedies: Sequence[str],
    is_logits: Callable[[int], bool] | None = None,
) -> str:
    """`parts` are what is known of `fixed_ram`."""
    smallest = min_memory(graph, time_limit=_SECONDS, gap=_GAP).plan
    rows, shown = Counter[str](), 0
    for kind, layer, size in uses_at_peak(graph, smallest, parts, is_logits):
        shown += layer is not None
        whose = "other layers" if shown > _LAYERS_SHOWN else layer or "the top module"
        rows[kind if layer is None else f"{kind} of {whose}"] += size
    least = smallest.peak_ram or 0
    figures = table((name, format_bytes(size)) for name, size in [*rows.items(), ("in all", least)])
    limit = budget if isinstance(budget, int) else graph.budget_bytes(budget)
    if TURN in graph.order:
        least = followable(graph, smallest, graph.base_peak).peak_ram
    first = f"Raise the budget to about {format_bytes(_padded(least))}."
    first += ' The budget "min" finds the least.' * (not parts.get(PAGED_STATE))  # it never pages
    if least <= limit:
        first = "Give the solver a longer time_limit, or loosen its other options. Raise the budget a little."
    advice = [first, "Use a smaller batch. remat_opt.torch.max_batch finds the largest.", *remedies]
    lines = [f"No plan fits a step of {graph.name} in {format_bytes(limit)}. The smallest one found holds:"]
    return "\n".join([*lines, figures, "What would help:", *(f"  - {x}" for x in advice)])


def remedies_for(
    graph: Graph, kept: int, parameters: Sequence[Any], settings: Settings, splitter: Splitter
) -> list[str]:
    """For a taped step. `kept` are the bytes of gradients from earlier steps."""
    found, floor = [], fullest_moment(graph)[0]
    for option, lighter, spare in _options(graph, settings, splitter):
        found += lighter_remedy(option, lighter, graph, spare)
    if kept:
        found.append("Call zero_grad before the forward pass, unless you accumulate gradients.")
    if settings.optimizer_in_backward and not any(map(post_accumulate_hooks, parameters)):
        found.append(
            "optimizer_in_backward=True saves nothing, since no parameter has a post-accumulate hook."
        )
    hungriest = max(graph.operations, key=lambda x: x.workspace)
    if hungriest.workspace > _MOSTLY * (floor - graph.fixed_ram) and "op" in hungriest.extra:
        found.append(
            f"{hungriest.id} alone takes {format_bytes(hungriest.workspace)} of temporaries. If it is a "
            "custom function, such as a library's chunked loss, give it smaller chunks or use plain calls, "
            "which can be split."
        )
    size, obstacle = splitter.tally.obstacle
    if obstacle and (not size or size >= _WORTH_SPLITTING * (floor - graph.fixed_ram)):
        found.append(obstacle)
    return found


def lighter_remedy(option: str, lighter: Graph, graph: Graph, spare: float = 0) -> list[str]:
    """What an option would need, if that is much less: the `lighter` graph's least, and a `spare` share."""
    if fullest_moment(lighter)[0] >= _WORTH_NAMING * fullest_moment(graph)[0]:
        return []
    least = min_memory(lighter, time_limit=_SECONDS, gap=_GAP).peak_ram
    least += int(spare * (least - lighter.fixed_ram))
    return [f"{option} would need about {format_bytes(_padded(least))}."]


def _padded(size: int) -> int:
    return size + int(_ROUNDING * size)


def _options(graph: Graph, settings: Settings, splitter: Splitter) -> Iterator[tuple[str, Graph, float]]:
    """Each with the graph that it would leave, and the share that it adds to that one's least memory."""

    def with_outputs(is_kept: Callable[[Node], bool]) -> Graph:
        return with_nodes(graph, [replace(x, output=x.output and is_kept(x)) for x in graph.nodes])

    if settings.split is False and splitter.tally.products:
        lighter = without_wide_values(graph, max(splitter.tally.products.values()))
        yield "Leaving out split=False", lighter, _FOR_CHUNKS
    if not settings.optimizer_in_backward:
        option = "Stepping the optimizer in gradient hooks, with optimizer_in_backward=True,"
        yield option, with_outputs(lambda node: not node.backward), 0
    yield (
        "Keeping only the loss, with no logits, cache or other result,",
        with_outputs(lambda node: node.backward),
        0,
    )
