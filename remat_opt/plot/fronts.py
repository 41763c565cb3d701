"""The least cost at every budget."""

import math
from typing import TYPE_CHECKING

from remat_opt._support.files import PathLike
from remat_opt.core.problem import overhead
from remat_opt.plot.canvas import BLUE, GREY, RED, finish, new_figure, ram_axis
from remat_opt.studies.fronts import Front, read_front

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def front(front: Front | PathLike, path: PathLike | None = None) -> "Figure":
    """Overhead against budget: the plans, their bound, the knee, and the budgets that nothing fits."""
    front = front if isinstance(front, Front) else read_front(front)
    blank, intervals = front._blank, front.intervals
    figure, (axis,) = new_figure("What each budget costs" + f": {blank.graph_name}" * bool(blank.graph_name))
    label, unit = ram_axis(front.most)

    def percent(cost: float) -> float:
        return 100 * overhead(cost, blank.base_cost or 0) if cost < math.inf else math.nan

    budgets = [end / unit for x in intervals for end in (x.least, x.most)]
    costs = [percent(x.cost) for x in intervals for _ in range(2)]
    bounds = [percent(x.lower_bound) for x in intervals for _ in range(2)]
    axis.plot(budgets, costs, color=BLUE, label="best plan")
    axis.plot(budgets, bounds, ":", color="black", lw=1.2, label=f"lower bound ({blank.bound_class})")
    axis.fill_between(budgets, bounds, costs, color=BLUE, alpha=0.15, lw=0)
    for name, colour, is_proven in (("none fits", RED, True), ("no plan found", GREY, False)):
        if span := [x for x in intervals if x.cost == math.inf and (x.lower_bound == math.inf) == is_proven]:
            axis.axvspan(
                span[0].least / unit, span[-1].most / unit, color=colour, alpha=0.15, lw=0, label=name
            )
    if (knee := front.knee) is not None:
        point = (knee.budget or 0) / unit, percent(knee.cost or 0)
        axis.plot(*point, "o", ms=14, mfc="none", color="black", label="knee")
    axis.set(xlabel=label.replace("RAM", "budget"), ylabel="overhead (% of the base cost)")
    axis.grid(alpha=0.25)
    axis.legend(frameon=False)
    return finish(figure, path)
