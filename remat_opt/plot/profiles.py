"""Performance profiles (Dolan and Moré, 2002)."""

import math
from collections.abc import Callable
from itertools import cycle
from typing import TYPE_CHECKING, Any

from remat_opt._support.files import PathLike
from remat_opt.errors import OptionError
from remat_opt.plot.canvas import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, finish, new_figure, plain
from remat_opt.studies.standings import SETTLED, Case, by_entry
from remat_opt.studies.sweeps import Row, Sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def profile(sweep: Sweep, path: PathLike | None = None) -> "Figure":
    """For each method and solver, the share of its cases in which it is within a factor of the best."""
    entries = by_entry(sweep)
    if not entries:
        raise OptionError("The table has no rows to draw. Run `remat-opt bench` first.")
    figure, (proofs, plans) = new_figure("Performance profile", columns=2, height=5)
    _panel(
        proofs, entries, lambda row: row.seconds if row.status in SETTLED else None, lambda ratio: ratio, 2
    )
    proofs.set(
        xscale="log", xlabel="time to a proof, as a multiple of the quickest", ylabel="share of its cases"
    )
    with_plans = {case for rows in entries.values() for case, row in rows.items() if row.cost is not None}
    planned = {name: {c: row for c, row in rows.items() if c in with_plans} for name, rows in entries.items()}
    _panel(plans, planned, lambda row: row.cost, lambda ratio: 100 * (ratio - 1), 0.1)
    plans.set_xscale("symlog", linthresh=0.01)
    plans.set(xlabel="cost above the cheapest plan (%)")
    figure.legend(*proofs.get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3)
    return finish(figure, path)


def _panel(
    axis: Any,
    entries: dict[str, dict[Case, Row]],
    measure: Callable[[Row], float | None],
    shown: Callable[[float], float],
    least_width: float,
) -> None:
    values = {
        name: {case: value for case, row in rows.items() if (value := measure(row)) is not None}
        for name, rows in entries.items()
    }
    best: dict[Case, float] = {}
    for case, value in (item for own in values.values() for item in own.items()):
        best[case] = min(value, best.get(case, math.inf))
    ratios = {
        name: sorted(
            shown(value / best[case] if value else 1)
            for case, value in own.items()
            if best[case] or not value
        )
        for name, own in values.items()
    }
    right = 1.1 * max([least_width, *(ratio for own in ratios.values() for ratio in own)])
    styles = zip(cycle((BLUE, RED, GREEN, ORANGE, PURPLE, SKY, GREY)), cycle(("-", "--", "-.", ":")))
    for (name, own), (colour, dashes) in zip(ratios.items(), styles, strict=False):
        shares = [done / max(len(entries[name]), 1) for done in (*range(len(own) + 1), len(own))]
        label = f"{plain(name)} ({len(entries[name])} cases)"
        axis.step([shown(1), *own, right], shares, dashes, where="post", color=colour, label=label)
    axis.set_ylim(-0.02, 1.02)
    axis.grid(alpha=0.25)
