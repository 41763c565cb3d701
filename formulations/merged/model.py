"""The variables of the adaptive models."""

from itertools import pairwise

import pyomo.environ as pyo

from remat_opt.formulations.context import ScheduleModel
from remat_opt.formulations.merged.focus import Focus, scope_at


class MergedModel(ScheduleModel):
    """Stage p starts at point p, the first run of operation p, and lasts until the next point.

    S[p, i]     tensor i is resident at point p
    R[p, v]     operation v is rerun in stage p, at least once
    Min[p, i]   tensor i is paged in during stage p, at least once
    Mout[p, i]  tensor i is paged out, right after its first run, which p names
    H[p, i]     tensor i is held in RAM all through stage p
    held[p]     the bytes of those tensors
    """

    counts_first_runs = False

    def __init__(self, block: pyo.Block, focus: Focus, *, paging: bool, recompute: bool) -> None:
        super().__init__(block)
        self.focus, self.points = focus, focus.points
        self.following = dict(pairwise(focus.points))
        self.scopes = scopes = {p: scope_at(self.context, p, focus.depth, recompute) for p in focus.points}

        self.S = self.variables("S", ((p, i) for p, scope in scopes.items() for i in scope.tensors))
        self.R = self.variables("R", ((p, v) for p, scope in scopes.items() for v in scope.reruns))
        if paging:
            self.Min = self.variables("Min", self.S)
            self.Mout = self.variables("Mout", sorted({(self.maker[i], i) for _, i in self.S}))

        # The reruns at which RAM is checked, and for their stages the tensors that may be held through.
        previous = {q: p for p, q in self.following.items()}
        self.bursts = [(previous[q], v) for q, v in sorted(focus.bursts) if (previous.get(q), v) in self.R]
        self.through = {
            p: [i for i in scopes[self.following[p]].tensors if (p, i) in self.S]
            for p in sorted({p for p, _ in self.bursts})
        }
        held_through = ((p, i) for p, tensors in self.through.items() for i in tensors)
        self.H = self.variables("H", held_through, within=pyo.UnitInterval)
        self.held = self.variables("held", self.through, within=pyo.NonNegativeReals)

    def is_open(self, p: int, i: int) -> bool:
        """Whether the model decides if tensor i is resident at p. If not, it takes i as always at hand."""
        return (p, i) in self.S and i not in self.scopes[p].pinned
