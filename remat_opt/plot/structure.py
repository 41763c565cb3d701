"""The graph itself."""

from typing import TYPE_CHECKING

import numpy as np

from remat_opt._support.files import PathLike, write_text
from remat_opt._support.units import byte_unit, format_bytes, format_cost, printable
from remat_opt.analysis.explain import explain
from remat_opt.core.graph import Graph, numbered
from remat_opt.core.result import Result
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.plot.canvas import BLUE, GREEN, GREY, MOST_LABELS, ORANGE, RED, finish, new_figure, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = {"forward": BLUE, "backward": ORANGE, "recomputed": RED, "paged": GREEN}


def graph(graph: GraphSource, plan: Result | None = None, path: PathLike | None = None) -> "Figure":
    """An arc diagram: tensors in the given order, an arc for each read, and each tensor's size below."""
    graph = as_graph(graph)
    title = f"{graph.name or 'graph'}: {len(graph.operations):,} operations, {len(graph.edges):,} reads"
    figure, (arcs, bars) = new_figure(title, rows=2, height=6)
    ends = np.array([[graph.tensor_index(node) for node in edge] for edge in graph.edges]).reshape(-1, 2)
    angle = np.linspace(0, np.pi, 25)
    middle, radius = ends.mean(axis=1, keepdims=True), np.diff(ends) / 2
    gaps = np.full((len(ends), 1), np.nan)
    x, y = np.hstack([middle + radius * np.cos(angle), gaps]), np.hstack([2 * radius * np.sin(angle), gaps])
    arcs.plot(x.ravel(), y.ravel(), color=GREY, lw=float(np.clip(250 / max(len(ends), 1), 0.15, 1)))
    arcs.set(ylabel="reads (height: nodes spanned)", ylim=(0, None))
    arcs.sharex(bars)
    arcs.tick_params(labelbottom=False)

    sizes, roles = numbered(graph).arrays.size, np.array(_roles(graph, plan))
    unit, factor = byte_unit(sizes.max())
    for role, colour in _COLOURS.items():
        if len(chosen := np.flatnonzero(roles == role)):
            bars.vlines(
                chosen, 0, sizes[chosen] / factor, color=colour, lw=float(np.clip(400 / len(graph), 0.4, 12))
            )
            bars.plot([], [], color=colour, lw=4, label=role)
    bars.set(xlabel="tensor, in the given order", ylabel=f"size ({unit})", ylim=(0, None))
    if len(graph) <= MOST_LABELS:
        labels = [plain(node.label[:20]) for node in graph.nodes]
        bars.set_xticks(range(len(graph)), labels, fontsize=8, rotation=90 * (max(map(len, labels)) > 3))
    figure.legend(frameon=False, loc="outside lower center", ncols=4)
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


def _roles(graph: Graph, plan: Result | None) -> list[str]:
    special = {}
    if plan is not None:
        extras = explain(graph, plan)
        special = {extra.node: "recomputed" for extra in extras.recomputed}
        special |= {extra.node: "paged" for extra in extras.paged}
    return [special.get(node.id, "backward" if node.backward else "forward") for node in graph.nodes]


def _quoted(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
