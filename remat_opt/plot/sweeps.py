"""The trade-off between memory and cost."""

from itertools import cycle
from typing import TYPE_CHECKING, Any

from remat_opt._support.files import PathLike
from remat_opt.plot.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    finish,
    new_figure,
    plain,
    ram_axis,
)
from remat_opt.studies.sweeps import Row, Sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def tradeoff(sweep: Sweep, path: PathLike | None = None) -> "Figure":
    """Overhead against budget for each method, with the bound and the knee; a panel for each graph."""
    count = len(sweep.graphs)
    figure, axes = new_figure("What each budget costs", rows=count, height=0.5 + 4 * count)
    for axis, graph in zip(axes, sweep.graphs, strict=True):
        _panel(axis, [row for row in sweep if row.graph == graph], sweep.knee(graph))
        axis.set_title(plain(graph), fontsize=10)
    return finish(figure, path)


def _panel(axis: Any, rows: list[Row], knee: Row | None) -> None:
    label, unit = ram_axis(max(row.budget for row in rows))
    several_solvers = len({row.solver for row in rows} - {None}) > 1
    series: dict[str, list[tuple[float, float]]] = {}
    bounds: dict[str | None, dict[float, float]] = {}
    for row in sorted(rows, key=lambda row: row.budget):
        name = f"{row.method} on {row.solver}" if several_solvers and row.solver else row.method
        points = series.setdefault(name, [])
        if row.overhead is not None:
            points.append((row.budget / unit, 100 * row.overhead))
        if row.lower_bound is not None and row.base_cost and row.solver and "offload" not in row.method:
            line = bounds.setdefault(row.bound_class, {})
            line[row.budget / unit] = max(
                line.get(row.budget / unit, 0), 100 * (row.lower_bound / row.base_cost - 1)
            )
    styles = zip(cycle((BLUE, RED, GREEN, ORANGE, PURPLE, SKY, GREY)), cycle("os^Dv"))
    for (name, points), (colour, marker) in zip(series.items(), styles, strict=False):
        text = plain(name) if points else f"{plain(name)} (no plan)"
        axis.plot(
            *zip(*points, strict=True) if points else ([], []), color=colour, marker=marker, ms=5, label=text
        )
    for (bound_class, line), dashes in zip(bounds.items(), cycle((":", "--"))):
        axis.plot(
            list(line),
            list(line.values()),
            dashes,
            color="black",
            lw=1.2,
            label=f"lower bound ({bound_class})",
        )
    if knee is not None and knee.overhead is not None:
        axis.plot(
            knee.budget / unit, 100 * knee.overhead, "o", ms=14, mfc="none", color="black", label="knee"
        )
    axis.set(xlabel=label.replace("RAM", "budget"), ylabel="overhead (% of the base cost)")
    axis.grid(alpha=0.25)
    axis.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
