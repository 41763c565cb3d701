"""A plan's peak in the user's terms, and tables of such figures."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from remat_opt._support.units import printable
from remat_opt.analysis.explain import explain
from remat_opt.core.graph import Graph, Node
from remat_opt.core.result import Result

OTHERS = "other tensors of the program"
WORKSPACE = "temporaries and code outside the model"


class Use(NamedTuple):
    kind: str
    layer: str | None  # None for what belongs to no layer
    bytes: int


def layer_of(graph: Graph, node: Node) -> str:
    maker = node if node.produced_by is None else graph.node(node.produced_by)
    return str(maker.extra.get("layer") or "")


def uses_at_peak(
    graph: Graph, plan: Result, parts: Mapping[str, int], is_logits: Callable[[int], bool] | None = None
) -> list[Use]:
    """They add up to the peak. `parts` are what is known of `fixed_ram`."""
    explanation, found = explain(graph, plan), Counter[tuple[str, str | None]]()
    has_loss = any("log_softmax" in str(node.extra.get("op")) for node in graph.operations)
    for name, size in explanation.resident:
        node = graph.node(name)
        kind = "gradients" if node.backward else "results" if node.output else "activations"
        if (
            not (layer := layer_of(graph, node)) and has_loss and is_logits and is_logits(size)
        ):  # the loss's own
            found["gradients of logits" if node.backward else "logits", None] += size
        else:
            found[kind, layer] += size
    rest = {OTHERS: graph.fixed_ram - sum(parts.values()), WORKSPACE: explanation.workspace}
    uses = [Use(kind, None, size) for kind, size in {**parts, **rest}.items()]
    return [x for x in (*uses, *(Use(*key, size) for key, size in found.most_common())) if x.bytes > 0]


def table(rows: Iterable[Sequence[str]]) -> str:
    """Indented, with the first column to the left and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, figures, others)] for name, *figures in cells)
    return "\n".join(f"  {'   '.join(line)}".rstrip() for line in lines)
