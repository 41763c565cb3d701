"""What the plots share: figures, units, colours and files."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from remat_opt._support.extras import require_extra
from remat_opt._support.files import PathLike, replacing, require_writable
from remat_opt._support.units import byte_unit, printable
from remat_opt.errors import OptionError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, RED, GREEN, ORANGE, PURPLE, SKY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
GREY = "#8C8C8C"
MOST_LABELS = 40  # along an axis
_SUFFIXES = (".png", ".svg", ".pdf")


def new_figure(
    title: str, *, rows: int = 1, columns: int = 1, height: float = 4.5
) -> tuple["Figure", list[Any]]:
    """A figure that needs no display and leaves pyplot's state alone."""
    figure = require_extra("matplotlib.figure", "plot").Figure(
        figsize=(9, height), dpi=120, layout="constrained"
    )
    figure.suptitle(plain(title))
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plain(text: object) -> str:
    """A name as text: matplotlib would read dollar signs as mathematics."""
    return printable(text).replace("$", r"\$")


def ram_axis(largest: float) -> tuple[str, int]:
    name, factor = byte_unit(largest)
    return f"RAM ({name})", factor


def require_drawable(path: PathLike) -> None:
    """Fail now, rather than after a long run, if a figure cannot be written there."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise OptionError(f"Cannot tell the format of {path}. End it in one of {', '.join(_SUFFIXES)}.")
    require_extra("matplotlib", "plot")
    require_writable(path)


def finish(figure: "Figure", path: PathLike | None) -> "Figure":
    if path is not None:
        require_drawable(path)
        with replacing(path) as scratch:
            figure.savefig(scratch)
    return figure
