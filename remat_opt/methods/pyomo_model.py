"""The Pyomo model of one problem: built when first needed, and watched for a user's changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyomo.core as pyo

from remat_opt._support.clock import Clock
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.errors import OptionError
from remat_opt.formulations import Context, Formulation
from remat_opt.formulations.base import BUILT_IN
from remat_opt.formulations.context import ScheduleModel
from remat_opt.formulations.outline import OutlinedBlock
from remat_opt.formulations.scale import scale_of
from remat_opt.formulations.side_constraints import write_constraints
from remat_opt.formulations.signature import Signature, signature_of
from remat_opt.solvers import load_plugins

_HOOKS = ("build", "refine", "next_round")  # those that write rows
_READERS = ("encode", "decode", "restart")


class Changes(NamedTuple):
    restrictions: bool = False  # constraints, or variables and their bounds
    objective: bool = False


class PyomoModel:
    """A user changes a model through the block that `lend` gives, or in a subclass of a built-in one."""

    def __init__(self, problem: Problem, formulation: Formulation) -> None:
        problem = problem.for_method(pages=formulation.pages)
        self.problem, self.formulation = problem, formulation
        kinds = type(formulation).__mro__
        self.is_from_scratch = BUILT_IN.isdisjoint(kinds)
        overridden = (
            set() if self.is_from_scratch else {hook for hook in _HOOKS if not _is_built_in(kinds, hook)}
        )
        self._is_variant = bool(overridden)
        self.adds_rows_later = bool(overridden - {"build"})  # so a solution may yet be ruled out
        # Heuristics complete its solutions, so a subclass's rows must be noticed and refused.
        self.is_closed = formulation.is_relaxation or not formulation.takes_constraints
        self.context = Context(
            problem,
            scale_of(problem, as_given=self.is_from_scratch or not formulation.is_relaxation),
            formulation.pages,
            formulation.recomputes,
            _tracks_changes=self._is_variant and self.is_closed,
        )
        if not (self._is_variant or self.is_from_scratch):
            self.context._extent = formulation._first_extent(problem.operation_count)
        self.is_built = False
        self.is_lent = False
        self.last_plan: Schedule | None = None
        # Only a subclass's `build` is watched for what it looks at.
        self._outlines = overridden == {"build"} and not self.is_closed
        self._outlines &= all(_is_built_in(kinds, hook) for hook in _READERS)
        self._block = (OutlinedBlock if self._outlines else pyo.ConcreteModel)(name=formulation.name)
        self._block.context = self.context
        self._block.scale = self.context.scale
        self._by_subclass = Changes()
        self._as_written: Signature | None = None
        self._found = Changes()  # the user's, which stay for as long as a solve does

    @property
    def block(self) -> pyo.ConcreteModel:
        if (m := self.written) is not None and m.is_outline:
            self.is_built = False  # if the deadline cuts this short
            m.complete()
            self.is_built = True
        return self._block

    @property
    def written(self) -> ScheduleModel | None:
        """The model that the formulation has written on the block. A subclass's may be an outline."""
        if not self.is_built:
            with self.rewriting():
                self.context._clear(self._block)
                self._build()
        return self.context.model

    def _build(self) -> None:
        context, block = self.context, self._block
        context._outlines = self._outlines
        if self._outlines:
            context.model = None  # of a build that was cut short
        try:
            self.formulation.build(block, self.problem)
        finally:
            context._outlines = False
        if (m := context.model) is not None and m.is_outline:
            is_cost = "minimise_cost" in {x.__name__ for x in m.parts} and not _objectives(block)
            if not (is_cost and m.has_true_sizes):
                m.complete()

    def whole(self) -> pyo.ConcreteModel:
        """The model with none of its rows left for later, ready for any of Pyomo's tools."""
        load_plugins()
        if self.context._extent is not None:
            self.context._extent, self.is_built = None, False
            if self.last_plan is not None:  # the variables hold the solution, as they do after any solve
                self.formulation.encode(self.block, self.problem, self.last_plan)
        return self.block

    def lend(self) -> pyo.ConcreteModel:
        """The model for the user, who may change it from now on."""
        block = self.whole()
        if not self.is_lent:
            self.is_lent, self._as_written = True, signature_of(block)
        return block

    def start(self, seed: int, clock: Clock) -> None:
        """Begin a solve."""
        self.context.seed, self.context.clock, self.context.round = seed, clock, 0
        self._found = Changes()

    def finish(self) -> None:
        """End a solve, however it ended, and leave the true model behind."""
        if self.is_built:
            with self.rewriting():
                self.formulation.restart(self._block)

    def changes(self) -> Changes:
        """What may differ from the built-in model. For a subclass, finding out takes building it."""
        by_subclass = Changes()
        if self._is_variant:
            m, goals = self.written, _objectives(self._block)
            is_cost = m is not None and (
                m.is_outline or (len(goals) == 1 and goals[0].expr is m.cost and goals[0].is_minimizing())
            )
            by_subclass = self._by_subclass if self.is_closed else Changes(True, not is_cost)
        return Changes(*map(max, by_subclass, self._by_user()))

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        """Around a formulation's own changes. A model that may be rewritten is built afresh if stopped."""
        was_changed = any(self._by_user())
        is_afresh = not self.is_built or self.formulation.is_relaxation or self.context._extent is not None
        self.is_built = not is_afresh
        try:
            yield
            if self.context._tracks_changes and is_afresh:
                self._by_subclass = Changes(*signature_of(self._block).differs(self.context._sealed))
            if is_afresh:
                self._write_constraints()
            self.is_built = True
        finally:
            if self.is_lent and not was_changed:
                self._as_written = signature_of(self._block)

    def _write_constraints(self) -> None:
        """After the formulation's own rows, so that no variant can leave them out."""
        if not self.problem.rules.constraints or self._block.component("constraint_0") is not None:
            return
        if self.context.model is None:
            raise OptionError(
                f"{self.formulation.name!r} cannot honour constraints, since its model has no R and S. "
                "Build it on a StagedModel, or use 'adaptive'."
            )
        write_constraints(self.context.model)
        if not any(self._by_subclass):
            self.context.model._seal()

    def _by_user(self) -> Changes:
        if self.is_lent and not any(self._found):
            self._found = Changes(*signature_of(self._block).differs(self._as_written))
        return self._found


def _objectives(block: pyo.Block) -> list[Any]:
    return list(block.component_data_objects(pyo.Objective, active=True))


def _is_built_in(kinds: tuple[type, ...], hook: str) -> bool:
    """Whether only our own classes define a method. One further along may be reached through `super`."""
    return all(kind in BUILT_IN or kind is Formulation for kind in kinds if hook in vars(kind))
