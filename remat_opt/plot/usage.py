"""Bars of where a step's memory and time go."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from remat_opt._support.files import PathLike
from remat_opt.plot.canvas import BLUE, ORANGE, finish, new_figure, plain, ram_axis

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Bars = Sequence[Mapping[str, float]]


def usage(title: str, sizes: Bars, seconds: Bars, path: PathLike | None) -> "Figure":
    """A row for each way to divide them, with bytes on the left and seconds on the right."""
    figure, axes = new_figure(title, rows=len(sizes), columns=2, height=3 * len(sizes))
    label, factor = ram_axis(max(max(x.values(), default=1) for x in sizes))
    kinds = (sizes, f"{label} at the peak", factor, BLUE), (seconds, "time (ms)", 1e-3, ORANGE)
    for column, (tables, name, unit, colour) in enumerate(kinds):
        for axis, bars in zip(axes[column::2], tables, strict=True):
            axis.barh([*map(plain, bars)], [x / unit for x in bars.values()], color=colour)
            axis.set(xlabel=name)
            axis.tick_params(axis="y", labelsize=8)
            axis.invert_yaxis()
    return finish(figure, path)
