"""Channels in the adaptive models, whose moments are their points.

Min[p, i] now says that tensor i is away at p and read in stage p. Back[p, i] stands for any other page-in.
"""

from dataclasses import replace

import numpy as np
import pyomo.core as pyo

from remat_opt.core.schedule import COMPUTE, FREE
from remat_opt.core.tuning import MOST_STALL_POINTS, NEW_STALL_POINTS
from remat_opt.encodings.runs import first_runs
from remat_opt.formulations.channels import Channels, Moment, rerun_times, write_whole_run
from remat_opt.formulations.context import Relation
from remat_opt.formulations.merged.focus import Focus
from remat_opt.formulations.merged.model import MergedModel
from remat_opt.simulator import Replay
from remat_opt.simulator.channels import lanes_of


def write_channels(m: MergedModel) -> None:
    """Min[p, i] <= A[p, i] <= Mout[maker(i), i]
    A[p, i] + S[p, i] <= 1
    A[q, i] + S[q, i] <= A[p, i] + S[p, i] + R[p, maker(i)]
    """
    S, R, Min, maker = m.S, m.R, m.Min, m.maker

    @m.constraint(m.Back)
    def back_from_storage(p: int, i: int) -> Relation:
        return m.Back[p, i] <= m.may_come_back(i)

    if m.reorders:
        write_whole_run(m)
        return
    m.A = A = m.variables("A", S, within=pyo.UnitInterval)

    @m.constraint(A)
    def read_if_away(p: int, i: int) -> Relation:
        return Min[p, i] <= A[p, i]

    @m.constraint((p, i) for p, i in A if m.problem.indexed.written_for(i) is not None)
    def away_if_written(p: int, i: int) -> Relation:
        return A[p, i] <= m.may_come_back(i)

    @m.constraint(A)
    def away_or_resident(p: int, i: int) -> Relation:
        return A[p, i] + S[p, i] <= 1

    @m.constraint((p, q, i) for p, q in m.following.items() for i in m.scopes[q].tensors if m.is_open(p, i))
    def stays_at_hand(p: int, q: int, i: int) -> Relation:
        return A[q, i] + S[q, i] <= A[p, i] + S[p, i] + R[p, maker[i]]

    count, reruns = m.problem.operation_count, rerun_times(m)
    moments = [Moment(p, p, {i: A[p, i] for i in m.scopes[p].tensors if m.is_open(p, i)}) for p in m.points]
    moments[-1] = moments[-1]._replace(due=_due_for_reruns(m, m.points[-1]))
    ends = sorted({*m.points, count})
    channels = Channels(m, ends, [reruns[p] for p in (-1, *ends[:-1])])
    channels.write_rows(_with_write_backs(m, [moment for moment in moments if moment.after < count]))


def _with_write_backs(m: MergedModel, moments: list[Moment]) -> list[Moment]:
    """An updated tensor is written before it leaves RAM, and by the end if the next step is to read it."""
    indexed, count = m.problem.indexed, m.problem.operation_count
    updated = [i for i in indexed.last_version if (m.maker[i], i) in m.Mout]
    if not updated:
        return moments
    return [
        *(x._replace(gone={i: 1 - m.S[x.before, i] for i in updated if i in x.away}) for x in moments),
        Moment(count, count, {}, gone={i: m.Mout[m.maker[i], i] for i in updated}),
    ]


def _due_for_reruns(m: MergedModel, p: int) -> dict[int, int]:
    """The latest that each tensor can be needed, to bring back for the first time what is missing at p.

    No other use of a page-in matters after the last point.
    """
    readers_of, due = m.problem.indexed.readers_of, dict[int, int]()
    count, is_rerun = m.problem.operation_count, set(m.scopes[p].reruns)
    for i in reversed(m.scopes[p].tensors):
        later = [v for v in readers_of[i] if v > p]
        made = [due.get(j, p + 1) for v in readers_of[i] if v in is_rerun for j in m.results[v]]
        is_for_next_step = m.problem.indexed.home[i] >= 0
        due[i] = later[0] if later else count if is_for_next_step else max(made, default=count)
    return due


def with_stalls(m: MergedModel, replay: Replay) -> Focus:
    """Points where a plan that fits waits longest, since that is where RAM is too tight for its transfers."""
    problem = m.problem
    if not (problem.pays_for_stalls or replay.time > problem.time_cap):
        return m.focus
    if not m.is_timed:
        return replace(m.focus, was_late=True)
    if m.reorders or len(m.points) >= MOST_STALL_POINTS or not replay._complete:
        return m.focus
    actions, nodes = replay.schedule._arrays(problem.indexed.ids)
    holds_clock = np.flatnonzero((actions == COMPUTE) | (actions == FREE))
    lanes = lanes_of(problem, replay.schedule, problem.rules.channels or 1)
    waits = lanes.starts[holds_clock] - np.append(0, lanes.ends[holds_clock][:-1])
    computes = np.flatnonzero(actions == COMPUTE)
    firsts = computes[first_runs(problem, problem.arrays.producer[nodes[computes]])]
    # A free waits to make room for the next first run. A read was kept out by one before.
    upcoming = problem.indexed.stored_count + np.searchsorted(firsts, holds_clock)
    by_point = np.bincount(
        np.where(actions[holds_clock] == FREE, upcoming, np.maximum(upcoming - 1, 0)), waits
    )
    for point in m.points:  # where the model has looked, its neighbours are next
        if point < len(by_point):
            by_point[max(point - 1, 0)] += by_point[point] / 2
    by_point[: problem.indexed.stored_count] = 0
    by_point[[p for p in m.points if p < len(by_point)]] = 0
    longest = np.argsort(-by_point, kind="stable")[:NEW_STALL_POINTS]
    return replace(m.focus, points=tuple(sorted({*m.points, *longest[by_point[longest] > 0].tolist()})))
