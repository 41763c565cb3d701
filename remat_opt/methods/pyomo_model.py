"""The Pyomo model of one problem: built when first needed, and watched for a user's changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pyomo.environ as pyo

from remat_opt._support.clock import Clock
from remat_opt.core.problem import Problem
from remat_opt.formulations import Context, Formulation
from remat_opt.formulations.scale import scale_of
from remat_opt.formulations.signature import Signature, signature_of


class Changes(NamedTuple):
    restrictions: bool = False  # constraints, or variables and their bounds
    objective: bool = False


class PyomoModel:
    """A user changes a model through the block that `lend` gives, or in a subclass of a built-in one."""

    def __init__(self, problem: Problem, formulation: Formulation) -> None:
        self.problem, self.formulation = problem, formulation
        built_in = [cls.__module__.startswith("remat_opt.") for cls in type(formulation).__mro__]
        self.is_from_scratch = sum(built_in) == 1  # of our classes it derives from `Formulation` alone
        self._is_variant = not built_in[0] and not self.is_from_scratch and _overrides_writing(formulation)
        self.context = Context(problem, scale_of(problem), tracks_changes=self._is_variant)
        self.is_built = False
        self.is_lent = False
        self._block = pyo.ConcreteModel(name=formulation.name)
        self._block.context, self._block.problem, self._block.scale = (
            self.context,
            problem,
            self.context.scale,
        )
        self._by_subclass = Changes()
        self._as_written: Signature | None = None

    @property
    def block(self) -> pyo.ConcreteModel:
        if not self.is_built:
            with self.rewriting():
                for component in list(self._block.component_objects(descend_into=False)):
                    self._block.del_component(component)
                self.formulation.build(self._block, self.problem)
        return self._block

    def lend(self) -> pyo.ConcreteModel:
        """The model for the user, who may change it from now on."""
        block = self.block
        if not self.is_lent:
            self.is_lent, self._as_written = True, signature_of(block)
        return block

    def start(self, seed: int, clock: Clock) -> None:
        """Begin a solve."""
        self.context.seed, self.context.clock, self.context.round = seed, clock, 0
        self._block.seed, self._block.clock = seed, clock

    def finish(self) -> None:
        """End a solve, however it ended, and leave the true model behind."""
        if self.is_built:
            with self.rewriting():
                self.formulation.restart(self._block)

    def changes(self) -> Changes:
        """What differs from the built-in model. For a subclass, finding out takes building it."""
        if self._is_variant:
            _ = self.block
        return Changes(*map(max, self._by_subclass, self._by_user()))

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        """Around a formulation's own changes. A relaxation that is stopped halfway is built afresh."""
        was_changed, is_afresh = any(self._by_user()), not self.is_built or self.formulation.is_relaxation
        self.is_built = not is_afresh
        try:
            yield
            self.is_built = True
            if self._is_variant and is_afresh:
                self._by_subclass = Changes(*signature_of(self._block).differs(self.context.sealed))
        finally:
            if self.is_lent and not was_changed:
                self._as_written = signature_of(self._block)

    def _by_user(self) -> Changes:
        return Changes(*signature_of(self._block).differs(self._as_written)) if self.is_lent else Changes()


def _overrides_writing(formulation: Formulation) -> bool:
    hooks = (getattr(type(formulation), name) for name in ("build", "refine", "next_round"))
    return any(not hook.__module__.startswith("remat_opt.") for hook in hooks)
