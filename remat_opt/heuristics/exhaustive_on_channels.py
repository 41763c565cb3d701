"""Exhaustive search over single steps, since on channels it matters when each transfer is issued."""

from collections.abc import Iterator
from functools import cache

from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.heuristics.exhaustive import Moves, members
from remat_opt.heuristics.labels import Label, State, cheapest_path

_Step = tuple[str, int]  # an action and a tensor
# A label's clocks: the time, until when each channel is busy, and then by tensor when its read ends, and
# by tensor when its write does. None is before the time, so that finished transfers tell no labels apart.
_NOW, _WRITING, _READING, _TRANSFERS = range(4)


def search_on_channels(
    problem: Problem, *, recompute: bool, cutoff: float, max_states: int
) -> tuple[float, Schedule | None]:
    """A cost that no schedule is below, and one that reaches it unless a limit came first."""
    bound, moves = cheapest_path(_TimedMoves(problem, recompute), cutoff, max_states)
    if moves is None:
        return bound, None
    ids = problem.indexed.ids
    return bound, Schedule([(action, ids[tensor]) for steps in moves for action, tensor in steps])


class _TimedMoves(Moves):
    """A move is one step, with the frees that make room for it. A free only waits, so later is no worse."""

    def __init__(self, problem: Problem, recompute: bool) -> None:
        super().__init__(problem, recompute, paging=True)
        self._arrived, self._written = _TRANSFERS, _TRANSFERS + len(problem.graph)
        self._seconds, self._write_seconds, self._read_seconds = (x.tolist() for x in problem.durations)
        self._time_to_come = cache(lambda done: sum(self._seconds[v] for v in self.waiting(done)))

    @property
    def start(self) -> Label:
        return super().start._replace(clocks=(0.0,) * (self._written + len(self.problem.graph)))

    def leaving(self, label: Label) -> Iterator[Label]:
        problem = self.problem
        for step, price, dropped, state in self._steps(label.state):
            done, resident, stored, left = state
            spent = resident & ~self.useful(done)
            steps = [*(("free", t) for t in members(dropped)), step, *(("free", t) for t in members(spent))]
            clocks = self._after(label.clocks, steps)
            end = max(clocks[_NOW] + self._time_to_come(done), clocks[_WRITING], clocks[_READING])
            if end <= problem.time_cap:
                cost = end if problem.pays_for_stalls else label.cost + price
                yield Label(cost, clocks, (done, resident ^ spent, stored, left), steps, label)

    def _steps(self, state: State) -> Iterator[tuple[_Step, float, int, State]]:
        """Each with its price, the tensors to free before it, and the state right after it."""
        problem, (done, resident, stored, left) = self.problem, state
        held, missing = resident & self.held(done), self.missing(state)
        runs = [(v, 0.0, self.capacity(done, v), left) for v in self.first_runs(state)]
        room = self.capacity(done, None)
        runs += [(v, self.compute[v], room, now_left) for v, now_left in self.reruns(state, missing)]
        for operation, price, capacity, now_left in runs:
            makes, step = self.makes[operation], ("compute", problem.results[operation][0])
            beside = capacity - problem.workspace[operation] - self.bytes(makes)
            for kept in self.fitting(resident, self.reads[operation] | held, beside):
                yield step, price, resident ^ kept, (done | 1 << operation, kept | makes, stored, now_left)
        for tensor in missing:
            if stored >> tensor & 1:
                for kept in self.fitting(resident, held, room - problem.size[tensor]):
                    following = done, kept | 1 << tensor, stored, left
                    yield ("page_in", tensor), self.page_in[tensor], resident ^ kept, following
        for tensor in members(resident & ~stored):
            if (still_left := self.storing(state, tensor)) is not None:
                following = done, resident, stored | 1 << tensor, still_left
                yield ("page_out", tensor), self.page_out[tensor], 0, following

    def _after(self, before: tuple[float, ...], steps: list[_Step]) -> tuple[float, ...]:
        """By the rules of `simulator.channels`."""
        problem, clocks, now = self.problem, list(before), before[_NOW]
        for action, tensor in steps:
            if action == "free":
                now = max(now, clocks[self._arrived + tensor], clocks[self._written + tensor])
            elif action == "compute":
                operation = problem.producer[tensor]
                now = max([now, *(clocks[self._arrived + i] for i in problem.inputs[operation])])
                now += self._seconds[operation]
            else:
                channel, ends, seconds = (
                    (_WRITING, self._written, self._write_seconds)
                    if action == "page_out"
                    else (_READING, self._arrived, self._read_seconds)
                )
                end = clocks[channel] = clocks[ends + tensor] = max(now, clocks[channel]) + seconds[tensor]
                if problem.rules.channels == 1:
                    clocks[_WRITING] = clocks[_READING] = end
        return tuple([clock if clock > now else now for clock in clocks])
