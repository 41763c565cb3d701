"""Between the values of an adaptive model's variables and a schedule."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import pyomo.core as pyo

from remat_opt.core.schedule import Schedule
from remat_opt.encodings.points import AtPoint, read_points, runs_through_points, with_waiting_buffers
from remat_opt.encodings.runs import first_run_positions, runs_of, schedule_from_runs
from remat_opt.formulations.context import Pair, Variables
from remat_opt.formulations.merged.model import MergedModel


def chosen_in_copies(m: MergedModel, family: Variables) -> list[Pair]:
    """Like `chosen`, for S or Min, with counts spread over the copies of repeated blocks.

    The first copies rerun, since they are read last. The next ones page, and the last ones keep.
    """
    chosen = []
    for p, i in family.chosen():
        if (copies := m.repeats.tensors.get(i)) is None:
            chosen.append((p, i))
            continue
        later = [q for q in m.points if q >= p]
        remade = [m.R[q, m.maker[i]] for q in later] + [m.Min[q, i] for q in later if family is m.S]
        count = round(family[p, i].value)
        start = min(round(sum(pyo.value(x, exception=False) or 0 for x in remade)), len(copies) - count)
        chosen += [(p, copy) for copy in copies[start : start + count]]
    return chosen


def kept_by_rounding(m: MergedModel, threshold: float) -> list[Pair]:
    """From an LP's solution: an operation is rerun each time that its summed R passes a threshold, plus 1."""
    total, reruns = defaultdict[int, float](lambda: 1 - threshold), set[Pair]()
    for (p, v), variable in m.R.items():
        before, total[v] = total[v], total[v] + (variable.value or 0)
        if int(total[v]) > int(before):
            reruns.add((p, v))
    return [(p, i) for p, i in m.S if (p, m.maker[i]) not in reruns]


def schedule_keeping(m: MergedModel, kept: Iterable[Pair]) -> Schedule:
    """What is not `kept` at a point is dropped there, and comes back as late as it can."""
    resident: dict[int, set[int]] = {p: set() for p in m.points}
    for p, i in kept:
        resident[p].add(i)
    droppable = [size > 0 for size in m.size]
    paged_in = set(chosen_in_copies(m, m.Min))
    runs = runs_through_points(m.problem, resident, paged_in, droppable, m.context.recomputes, m.first_runs())
    return schedule_from_runs(m.problem, runs)


def write_schedule(m: MergedModel, schedule: Schedule) -> bool:
    """Set every variable to the value that a schedule gives it. False if the model has not its order."""
    runs = runs_of(m.problem, schedule)
    position = [*first_run_positions(m.problem, runs).tolist(), len(runs)]
    if not m.reorders and position != sorted(position):
        return False
    seen = read_points(m.problem, runs, m.points)
    stored = {m.problem.indexed.written_for(i) for stage in seen.values() for i in stage.paged_in}
    if m.is_timed:
        seen = with_waiting_buffers(m.problem, schedule, seen)

    def is_held(p: int, i: int) -> bool:
        made_anew = (
            m.maker[i] in seen[p].reruns or i in seen[p].paged_in or position[m.maker[i]] > position[p]
        )
        return i in seen[m.following[p]].resident and not made_anew

    def in_copies(holds: Callable[[int, int], bool], copies: Mapping[int, list[int]]) -> Callable[..., float]:
        return lambda p, item: sum(holds(p, copy) for copy in copies.get(item, (item,)))

    tensors, held = m.repeats.tensors, in_copies(is_held, m.repeats.tensors)
    m.S.assign(in_copies(lambda p, i: i in seen[p].resident, tensors))
    m.W.assign(lambda p, v: position[v] > position[p])
    m.R.assign(in_copies(lambda p, v: v in seen[p].reruns, m.repeats.operations))
    m.Min.assign(in_copies(lambda p, i: i in seen[p].paged_in, tensors))
    m.Mout.assign(in_copies(lambda _, i: i in stored, tensors))
    m.V.assign(lambda p, q, v: any(v in seen[r].reruns for r in m.points if p <= r < q))
    m.H.assign(held)
    m.held.assign(lambda p: sum(m.size[i] * held(p, i) for i in m.through[p]))
    if m.is_timed:
        _write_away(m, seen)
    m.assign_counters()
    return True


def _write_away(m: MergedModel, seen: Mapping[int, AtPoint]) -> None:
    away: dict[int, set[int]] = {}
    for p in reversed(m.points):
        later = away.get(m.following.get(p, -1), set())
        away[p] = {i for i in seen[p].paged_in | later if m.maker[i] not in seen[p].reruns} - seen[p].resident
    m.A.assign(lambda p, i: i in away[p])
    m.Min.assign(lambda p, i: i in away[p] and i in seen[p].paged_in)
    m.Back.assign(lambda p, i: i not in away[p] and i in seen[p].paged_in)
