"""Between the values of an adaptive model's variables and a schedule."""

from collections.abc import Iterable

from remat_opt.core.schedule import Schedule
from remat_opt.encodings.points import read_points, runs_through_points
from remat_opt.encodings.runs import runs_of, schedule_from_runs
from remat_opt.formulations.context import Pair
from remat_opt.formulations.merged.model import MergedModel


def schedule_keeping(m: MergedModel, kept: Iterable[Pair]) -> Schedule:
    """What is not `kept` at a point is dropped there, and comes back as late as it can."""
    resident: dict[int, set[int]] = {p: set() for p in m.points}
    for p, i in kept:
        resident[p].add(i)
    droppable = [size > 0 for size in m.size]
    runs = runs_through_points(m.problem, resident, set(m.Min.chosen()), droppable, m.context.recomputes)
    return schedule_from_runs(m.problem, runs)


def write_schedule(m: MergedModel, schedule: Schedule) -> bool:
    """Set every variable to the value that a schedule gives it. False if it leaves the given order."""
    seen = read_points(m.problem, runs_of(m.problem, schedule), m.points)
    if seen is None:
        return False
    stored = {i for stage in seen.values() for i in stage.paged_in}

    def is_held(p: int, i: int) -> bool:
        made_anew = m.maker[i] in seen[p].reruns or i in seen[p].paged_in
        return i in seen[m.following[p]].resident and not made_anew

    m.S.assign(lambda p, i: i in seen[p].resident)
    m.R.assign(lambda p, v: v in seen[p].reruns)
    m.Min.assign(lambda p, i: i in seen[p].paged_in)
    m.Mout.assign(lambda _, i: i in stored)
    m.H.assign(is_held)
    m.held.assign(lambda p: sum(m.size[i] for i in m.through[p] if is_held(p, i)))
    m.assign_counters()
    return True
