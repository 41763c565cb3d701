"""The graph itself."""

from typing import TYPE_CHECKING

import numpy as np

from remat_opt._support.extras import require_extra
from remat_opt._support.files import PathLike, write_text
from remat_opt._support.units import byte_unit, format_bytes, format_cost, printable
from remat_opt.analysis.explain import explain
from remat_opt.core.graph import Graph, Ints, numbered
from remat_opt.core.result import Result
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.plot.canvas import (
    BLUE,
    GREEN,
    GREY,
    MOST_LABELS,
    ORANGE,
    PURPLE,
    RED,
    finish,
    new_figure,
    plain,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = {"forward": BLUE, "backward": ORANGE, "recomputed": RED, "paged": GREEN, "stored": PURPLE}
_COLUMNS = 2048  # twice the pixels across the figure
_MOST_ARCS = 10_000


def graph(graph: GraphSource, plan: Result | None = None, path: PathLike | None = None) -> "Figure":
    """An arc diagram: tensors in the given order, an arc for each read, and each tensor's size below."""
    graph = as_graph(graph)
    indexed = numbered(graph)
    sources, readers = indexed.arrays.inputs, indexed.arrays.result_start[indexed.readers]
    operations = len(graph.operations) - len(graph.stored)
    title = f"{graph.name or 'graph'}: {operations:,} operations, {len(sources):,} reads"
    figure, (arcs, bars) = new_figure(title, rows=2, height=6)
    shown = _distinct_arcs(sources, readers, len(graph))
    middle, radius = (readers + sources)[shown, None] / 2, (readers - sources)[shown, None] / 2
    angle = np.linspace(0, np.pi, 25)
    curves = np.dstack([middle + radius * np.cos(angle), 2 * radius * np.sin(angle)])
    # As one line, the arcs would all be rasterised at once.
    lines = require_extra("matplotlib.collections", "plot").LineCollection
    arcs.add_collection(lines(curves, color=GREY, lw=float(np.clip(250 / max(len(shown), 1), 0.15, 1))))
    arcs.autoscale_view()
    arcs.set(ylabel="reads (height: nodes spanned)", ylim=(0, None))
    arcs.sharex(bars)
    arcs.tick_params(labelbottom=False)

    sizes, roles = indexed.arrays.size, np.array(_roles(graph, plan))
    unit, factor = byte_unit(sizes.max())
    for role, colour in _COLOURS.items():
        if len(chosen := np.flatnonzero(roles == role)):
            chosen = chosen[_largest_in_each(chosen * _COLUMNS // len(graph), sizes[chosen])]
            bars.vlines(
                chosen, 0, sizes[chosen] / factor, color=colour, lw=float(np.clip(400 / len(graph), 0.4, 12))
            )
            bars.plot([], [], color=colour, lw=4, label=role)
    bars.set(xlabel="tensor, in the given order", ylabel=f"size ({unit})", ylim=(0, None))
    if len(graph) <= MOST_LABELS:
        labels = [plain(node.label[:20]) for node in graph.nodes]
        bars.set_xticks(range(len(graph)), labels, fontsize=8, rotation=90 * (max(map(len, labels)) > 3))
    figure.legend(frameon=False, loc="outside lower center", ncols=5)
    return finish(figure, path)


def dot(graph: GraphSource, plan: Result | None = None, path: PathLike | None = None) -> str:
    """The graph in Graphviz's DOT language. It needs no matplotlib."""
    graph = as_graph(graph)
    lines = [f'digraph "{_quoted(graph.name)}" {{', "  node [shape=box, style=rounded];"]
    for index, (node, role) in enumerate(zip(graph.nodes, _roles(graph, plan), strict=True)):
        facts = f"{format_bytes(node.cost_ram)}, cost {format_cost(node.cost_cpu)}, {role}"
        lines.append(f'  n{index} [label="{_quoted(node.label)}\\n{facts}", color="{_COLOURS[role]}"];')
        if node.produced_by is not None:
            lines.append(f"  n{graph.tensor_index(node.produced_by)} -> n{index} [style=dashed];")
    lines += [
        f"  n{graph.tensor_index(source)} -> n{graph.tensor_index(reader)};" for source, reader in graph.edges
    ]
    text = "\n".join([*lines, "}\n"])
    if path is not None:
        write_text(path, text)
    return text


def _distinct_arcs(sources: Ints, readers: Ints, count: int) -> Ints:
    """The reads to draw: of too many, the longest among those whose ends lie in the same columns."""
    shown, columns = np.arange(len(sources)), _COLUMNS
    while len(shown) > _MOST_ARCS:
        first, last = sources[shown], readers[shown]
        cells = first * columns // count * columns + last * columns // count
        shown, columns = shown[_largest_in_each(cells, last - first)], columns // 2
    return shown


def _largest_in_each(groups: Ints, values: Ints) -> Ints:
    """The position of each group's largest value."""
    order = np.argsort(-values, kind="stable")
    return order[np.unique(groups[order], return_index=True)[1]]


def _roles(graph: Graph, plan: Result | None) -> list[str]:
    special = dict.fromkeys(graph.stored, "stored")
    if plan is not None:
        extras = explain(graph, plan)
        special |= {extra.node: "recomputed" for extra in extras.recomputed}
        special |= {extra.node: "paged" for extra in extras.paged}
    return [special.get(node.id, "backward" if node.backward else "forward") for node in graph.nodes]


def _quoted(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
