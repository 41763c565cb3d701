"""The rows that time transfers on channels. Every valid schedule keeps them, so the bound stays true.

Time is cut into periods, each of which ends with a first run. What is on storage at some moment was written
since it was made, and is read before it is needed. Both must fit in the time that there is.

A[p, i]       tensor i is away at p: it is not resident, and comes back by a page-in
stall[k]      the waiting in period k
delay[k]      the reruns and the waiting in periods up to k
queued[...]   the transfers that one window must hold
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyomo.core as pyo

from remat_opt.core.tuning import FEWEST_CHANNEL_WINDOWS, MOST_CHANNEL_WINDOWS
from remat_opt.formulations.context import Relation, ScheduleModel, Term

_WRITES, _READS = 0, 1


class Moment(NamedTuple):
    """What is `away` was written `before` one first run starts, and is read `after` another ends."""

    before: int
    after: int
    away: Mapping[int, Term]
    due: Mapping[int, int] | None = None  # the first run that needs each, if more is known than who reads it
    gone: Mapping[
        int, Term
    ] = {}  # the last versions that were written by then, though they may not come back

    @property
    def written(self) -> Mapping[int, Term]:
        return {**self.away, **self.gone}


class _Window(NamedTuple):
    """From the end of one first run to the start of a later one."""

    after: int
    before: int


@dataclass
class Channels:
    """`ends` are the first runs that end the periods, and `reruns` is the time of those in each."""

    m: ScheduleModel
    ends: Sequence[int]
    reruns: Sequence[Term]
    # Each variable that sums others, with its value, and each row on time: a load, and its window.
    _sums: list[tuple[Term, Term]] = field(default_factory=list)
    _fits: list[tuple[Term, _Window]] = field(default_factory=list)

    def __post_init__(self) -> None:
        m, periods = self.m, range(len(self.ends))
        self._start = np.append(0, np.cumsum(m.problem.durations.compute)) / m.scale.time
        m.channels, m.stall = self, m.variables("stall", periods, within=pyo.NonNegativeReals)
        self.delay = delay = m.variables("delay", periods, within=pyo.NonNegativeReals)

        @m.constraint(periods)
        def delayed(k: int) -> Relation:
            return delay[k] == delay[k - 1] + self.reruns[k] + m.stall[k]

    def write_rows(self, moments: Sequence[Moment]) -> None:
        """the transfers in a window <= its first runs' time + the delay in its periods"""
        m = self.m
        self._fits += [*self._whole_run(), *self._around(moments), *self._between(moments)]

        @m.constraint(range(len(self._fits)))
        def transfers_fit(number: int) -> Relation:
            load, window = self._fits[number]
            return load <= self._length(window)

        if m.problem.rules.max_slowdown is not None:

            @m.constraint()
            def within_deadline() -> Relation:
                spare = m.problem.time_cap - m.problem.graph.base_cost
                return self.delay[len(self.ends) - 1] <= spare / m.scale.time + self._start[-1] * 1e-9

    def assign(self) -> None:
        """Once the other variables have a schedule's values, add the stalls that the rows ask for."""
        for variable, total in self._sums:
            variable.set_value(pyo.value(total), skip_validation=True)
        reruns = np.array([pyo.value(time) for time in self.reruns], np.float64)
        stalls = np.zeros(len(self.ends))
        # In the last period of the window that ends first, a stall serves most others.
        for load, (after, before) in sorted(self._fits, key=lambda fit: (fit[1].before, -fit[1].after)):
            first, last = self._period(after + 1), self._period(before)
            length = self._first_runs(after, before) + (reruns + stalls)[first : last + 1].sum()
            stalls[last] += max(0.0, pyo.value(load) - length)
        delays = np.cumsum(reruns + stalls)
        self.m.stall.assign(stalls.__getitem__)
        self.delay.assign(delays.__getitem__)

    def _whole_run(self) -> Iterator[tuple[Term, _Window]]:
        m, window = self.m, _Window(-1, self.m.problem.operation_count)
        writes = pyo.quicksum(m.scale.write_times[i] * x for (_, i), x in m.Mout.items())
        reads = pyo.quicksum(
            m.scale.read_times[i] * x for each in (m.Min, m.Back) for (_, i), x in each.items()
        )
        yield from ((load, window) for load in ([writes + reads] if self._is_shared else [writes, reads]))

    def _around(self, moments: Sequence[Moment]) -> Iterator[tuple[Term, _Window]]:
        """Ever longer windows on each side of each moment. Each holds the last one's transfers, and more."""
        m, most = self.m, max(FEWEST_CHANNEL_WINDOWS, MOST_CHANNEL_WINDOWS // (2 * len(moments) or 1))
        loads = {}
        for number, moment in enumerate(moments):
            (before, after, away, due, _), written = moment, moment.written
            made = _grouped({i: -m.maker[i] for i in written if i >= m.problem.indexed.stored_count}, most)
            needed = _grouped({i: due[i] if due else self._due(i, after) for i in away}, most)
            for side, groups, times, moved in (
                (_WRITES, made, m.scale.write_times, written),
                (_READS, needed, m.scale.read_times, away),
            ):
                for rank, (edge, tensors) in enumerate(groups):
                    window = _Window(-edge, before) if side == _WRITES else _Window(after, edge)
                    loads[number, side, rank] = pyo.quicksum(times[i] * moved[i] for i in tensors), window
        queued = m.variables("queued", loads, within=pyo.NonNegativeReals)
        totals = {(n, side, rank): queued[n, side, rank - 1] + x for (n, side, rank), (x, _) in loads.items()}
        self._sums += [(queued[index], total) for index, total in totals.items()]

        @m.constraint(loads)
        def queue_grows(*index: int) -> Relation:
            return queued[index] == totals[index]  # type: ignore[index]

        return ((queued[index], window) for index, (_, window) in loads.items())

    def _between(self, moments: Sequence[Moment]) -> Iterator[tuple[Term, _Window]]:
        """A shared channel takes both the reads after one moment and the writes before the next."""
        m = self.m
        pairs = list(pairwise(moments))
        if moments and moments[-1].gone:  # the write-backs share it with every read before the end
            pairs += [(moment, moments[-1]) for moment in moments[:-2]]
        for first, second in pairs if self._is_shared else ():
            after, away, before, leaving = first.after, first.away, second.before, second.written
            reads = (m.scale.read_times[i] * x for i, x in away.items() if self._due(i, after) <= before)
            writes = (m.scale.write_times[i] * x for i, x in leaving.items() if m.maker[i] >= after)
            yield pyo.quicksum(reads) + pyo.quicksum(writes), _Window(after, before)

    @property
    def _is_shared(self) -> bool:
        return self.m.problem.rules.channels == 1

    def _due(self, tensor: int, after: int) -> int:
        """The next first run that reads it. Where only reruns do, the latest possible is the end."""
        readers = self.m.problem.indexed.readers_of[tensor]
        position = bisect_left(readers, after + 1)
        return readers[position] if position < len(readers) else self.m.problem.operation_count

    def _length(self, window: _Window) -> Term:
        first, last = self._period(window.after + 1), self._period(window.before)
        return self._first_runs(*window) + self.delay[last] - self.delay[first - 1]

    def _first_runs(self, after: int, before: int) -> float:
        """With a margin for rounding."""
        return float(self._start[before] - self._start[after + 1] + self._start[-1] * 1e-12)

    def _period(self, operation: int) -> int:
        """That of the burst before a first run."""
        return bisect_left(self.ends, operation)


def rerun_times(m: ScheduleModel) -> dict[int, Term]:
    """By stage, for a model whose stages are in order."""
    terms = defaultdict[int, list[Term]](list)
    for (t, v), runs in m.R.items():
        if m.scale.compute_times[v] and not (m.counts_first_runs and t == v):
            terms[t].append(m.scale.compute_times[v] * runs)
    return defaultdict(int, {t: pyo.quicksum(its) for t, its in terms.items()})


def write_whole_run(m: ScheduleModel) -> None:
    """For a model whose first runs move: one period, and no moments."""
    times = m.scale.compute_times
    reruns = pyo.quicksum(times[v] * runs for (_, v), runs in m.R.items()) - sum(times) * m.counts_first_runs
    Channels(m, [m.problem.operation_count], [reruns]).write_rows([])


def _grouped(keys: Mapping[int, int], most: int) -> list[tuple[int, list[int]]]:
    """The tensors in at most so many groups by rising key, each with its highest key."""
    distinct = sorted(set(keys.values()))
    edges = distinct[::-1][:: -(-len(distinct) // most) or 1][::-1]
    groups: list[list[int]] = [[] for _ in edges]
    for tensor, key in keys.items():
        groups[bisect_left(edges, key)].append(tensor)
    return list(zip(edges, groups, strict=True))
