"""The variables of the full models."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import pyomo.core as pyo

from remat_opt._support.clock import check_time
from remat_opt.core.limits import Phase
from remat_opt.encodings.stages import must_keep
from remat_opt.errors import OptionError
from remat_opt.formulations.context import Relation, ScheduleModel, Term, Variables
from remat_opt.formulations.outline import Named
from remat_opt.formulations.staged.layout import lay_out

_OF_THE_WHOLE = ("Free_E", "U", "Ssd", "Min", "Mout", "A", "Back", "stall", "channels", "cost")


class StagedModel(ScheduleModel):
    """Adds the variables of Checkmate (Jain et al., MLSys 2020), and POET's if the formulation pages.

    R[t, k]          operation k runs in stage t
    S[t, i]          tensor i is resident when stage t starts; POET calls it Sram
    Free_E[t, i, k]  tensor i is freed right after operation k runs in stage t
    U[t, k]          the RAM in use while k runs in stage t, less its workspace
    Ssd[t, i]        tensor i is on storage when stage t starts
    Min[t, i]        tensor i is paged in at the end of stage t
    Mout[t, i]       tensor i is paged out in stage t, as soon as it is resident

    relaxed: the binaries take any value from 0 to 1.
    frontier: stage t ends with operation t, so later ones have no variables in it.
    """

    counts_first_runs = True

    def __init__(self, block: pyo.Block, *, relaxed: bool = False, frontier: bool = True) -> None:
        super().__init__(block)
        self.paging, self.frontier = self.context.pages, frontier
        extent = self.context._extent if frontier else None
        self.layout = layout = lay_out(
            self.problem, frontier=frontier, recompute=self.context.recomputes, extent=extent
        )
        self.stages = range(len(layout.runs))
        self._binary = binary = pyo.UnitInterval if relaxed else pyo.Binary
        self._named = Named(layout.runs, binary), Named(layout.kept, binary)
        if self.context._outlines:
            self.R, self.S = cast(tuple[Variables, Variables], self._named)
            self.Sram, self.is_outline = self.S, True
            self._put_off = {name: vars(self).pop(name) for name in _OF_THE_WHOLE if name in vars(self)}
        else:
            self._add_variables()
        for output in self.inputs[self.problem.operation_count]:
            self.S[len(self.stages), output].fix(1)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_WHOLE and self.complete():
            return getattr(self, name)
        raise AttributeError(f"A StagedModel has no {name!r}.")

    def complete(self) -> bool:
        if not self.is_outline:
            return False
        parts, self.parts, self.is_outline = self.parts, [], False
        vars(self).update(self._put_off)
        self._add_variables()
        for part in parts:
            self.write_part(part)
        return True

    def _add_variables(self) -> None:
        layout, binary = self.layout, self._binary
        self.R = self._named[0].add_to(self.block, "R")
        check_time()
        self.S = self.Sram = self._named[1].add_to(self.block, "S")
        # Binary R and S leave no gain in a fractional free, so the solver need not branch on it.
        frees = ((t, i, k) for (t, i), after in layout.freed_after.items() for k in after)
        self.Free_E = self.variables("Free_E", frees, within=pyo.UnitInterval)
        self.U = self.variables(
            "U", ((t, k) for t in layout.accounted for k in layout.runs[t]), within=pyo.NonNegativeReals
        )
        self.Ssd = Variables()
        if self.paging:
            self.block.Sram = pyo.Reference(self.block.S)
            at_home = self.problem.indexed.stored_count  # and as many stages pass before anything runs
            stored = [(t, i) for t, i in self.S if t in self.stages and t >= at_home]
            self.Ssd = self.variables("Ssd", stored, within=binary)
            read = [(at_home - 1, i) for i in range(at_home)] + stored
            self.Min = self.variables("Min", ((t, i) for t, i in read if (t + 1, i) in self.S), within=binary)
            self.Mout = self.variables("Mout", ((t - 1, i) for t, i in stored if i >= at_home), within=binary)
            for index in (index for index in stored if index[1] < at_home):
                self.Ssd[index].fix(1)

    def decisions(self) -> dict[str, Variables]:
        """The variables that make a schedule, by family. Of an outline, those that have been named."""
        if self.is_outline:
            return {"R": self._named[0].made, "S": self._named[1].made}
        return {"R": self.R, "S": self.S, "Min": self.Min, "Mout": self.Mout}

    def made(self, k: int) -> float:
        """The bytes that a run adds to U. An update in place adds less than its results."""
        return sum(self.size[i] for i in self.results[k]) + min(self.workspace[k], 0)

    def freed(self, t: int, i: int, before: float = math.inf) -> Term:
        """The sum of Free_E[t, i, k] over the operations k before `before`, or over the whole stage."""
        return sum(self.Free_E[t, i, k] for k in self.layout.freed_after.get((t, i), ()) if k < before)

    def least_ram(self, t: int) -> Term:
        """What stage t's first run takes beside all that stays for the next stage, if U is left out."""
        own, size = {*self.inputs[t], *self.results[t]}, self.size
        staying = [i for i in self.layout.kept[t + 1] if size[i] and i not in own]
        beside = pyo.quicksum(size[i] * self.S[t + 1, i] for i in staying)
        paged_in = pyo.quicksum(size[i] * self.Min[t, i] for i in staying if (t, i) in self.Min)
        return beside - paged_in + sum(size[i] for i in own) + self.workspace[t]

    def keeping(self, tensors: Sequence[int]) -> Iterator[Relation]:
        """S[t, i] = 1 until the last read. It is not brought back meanwhile, but for a sibling's rerun."""
        for i in tensors:
            self._require_frontier("Keep")
            k, last_read = self.maker[i], int(self.problem.arrays.last_read[i])
            yield self.Min[k, i] <= 0
            for t in range(k + 1, last_read + 1):
                yield self.S[t, i] >= 1
                if t < last_read or self.problem.arrays.output[i]:
                    yield self.Min[t, i] <= 0
                if all(must_keep(self.problem, t, sibling) for sibling in self.results[k]):
                    yield self.R[t, k] <= 0

    def fitting_in(self, phase: Phase) -> Iterator[Relation]:
        self._require_frontier("PhaseBudget")
        room = self.scale.room(phase.capacity)
        for t in range(phase.first, phase.last + 1):
            if (t, t) not in self.U:
                yield self.least_ram(t) <= room
                continue
            for k in self.layout.runs[t] if t > phase.first else [t]:
                yield self.U[t, k] + max(self.workspace[k], 0) * self.R[t, k] <= room

    def budget_limits(self) -> Iterator[Any]:
        yield from self.U.values()
        for name in ("workspace_fits", "first_run_fits", "end_fits"):
            yield from (self.block.component(name) or {}).values()

    def _require_frontier(self, constraint: str) -> None:
        if not self.frontier:
            raise OptionError(
                f"A model whose first runs move cannot honour {constraint}. Use the stage rule 'frontier'."
            )
