"""What a formulation knows while it writes its model, and how it writes variables and rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pyomo.core as pyo

from remat_opt._support.clock import Clock, check_time
from remat_opt.core.graph import Floats
from remat_opt.core.limits import Phase
from remat_opt.core.problem import Problem
from remat_opt.errors import OptionError
from remat_opt.formulations.scale import Scale
from remat_opt.formulations.signature import Signature, signature_of
from remat_opt.simulator import Replay

Term = Any  # a number, a variable or a Pyomo expression
Relation = Any  # a comparison of terms
Rule = Callable[..., Relation]
Pair = tuple[int, int]


class Hints(NamedTuple):
    """How the solve stands after a round."""

    is_hard: bool = False  # the solver is getting nowhere
    is_finished: bool = True  # it solved the model as it stands
    best: Replay | None = None
    duals: Mapping[Any, float] | None = None


@dataclass
class Context:
    """What the solve gives a formulation, as `block.context`."""

    problem: Problem
    scale: Scale
    pages: bool = False  # as the formulation declares, which is what the result will say
    recomputes: bool = True
    seed: int = 0
    clock: Clock = field(default_factory=Clock)
    round: int = 0  # of this solve; a round is one call to the solver, its decoding and its refinement
    model: "ScheduleModel | None" = None
    # For a subclass of a built-in relaxation: the block as the built-in one left it.
    _tracks_changes: bool = False
    _sealed: Signature | None = None
    _outlines: bool = False  # a subclass is building, and the built-in rows may wait
    _extent: Any = None  # how much of the model is to be written; None for all
    _hints: Hints = field(default_factory=Hints)

    @staticmethod
    def _clear(block: pyo.Block) -> None:
        for component in list(block.component_objects(descend_into=False)):
            block.del_component(component)


class Variables(dict[Any, Any]):
    """A family of variables by index. One that could only be zero does not exist, and reads as 0."""

    def __missing__(self, index: Any) -> int:
        return 0

    def chosen(self, above: float = 0.5) -> list[Any]:
        """The indices at which a solved binary is 1. Solvers return values such as 0.9999999."""
        return [index for index, binary in self.items() if (binary.value or 0) > above]

    def as_array(self, stages: int, items: int) -> Floats:
        """The values, from 0 to 1, of a family indexed by stage and item."""
        matrix = np.zeros((stages, items))
        for index, variable in self.items():
            matrix[index] = variable.value or 0.0
        return matrix.clip(0, 1)

    def assign(self, value: Callable[..., float]) -> None:
        """Give each variable that is not fixed the `value` of its index."""
        for index, variable in self.items():
            if not variable.fixed:
                number = value(*index) if isinstance(index, tuple) else value(index)
                variable.set_value(float(number), skip_validation=True)


class ScheduleModel(ABC):
    """The data and variables of a model that is a sequence of stages, under their names in the papers.

    `R[t, v]`: operation v runs in stage t. `S[t, i]`: tensor i is resident when stage t starts.
    `Min[t, i]`, `Mout[t, i]`: tensor i is paged in, or out, in stage t.
    """

    counts_first_runs: bool  # whether R does, or counts reruns alone
    is_linear_for_now = False  # its integers are relaxed, for rounds that only tighten it

    def __init__(self, block: pyo.Block) -> None:
        self.block = block
        self.context: Context = block.context
        self.context.model = self
        self.problem, self.scale = self.context.problem, self.context.scale
        self.maker, self.inputs, self.results = (
            self.problem.producer,
            self.problem.inputs,
            self.problem.results,
        )
        self.size, self.workspace = [*self.scale.sizes], [*self.scale.workspaces]
        self.budget = self.scale.capacity
        self.R, self.S, self.Min, self.Mout = Variables(), Variables(), Variables(), Variables()
        # Under channels: their rows, and the variables that `formulations.channels` describes.
        self.channels: Any = None
        self.A, self.Back, self.stall = Variables(), Variables(), Variables()
        self.counters: list[tuple[Any, Term]] = []  # the constraints' counts, each with what the model sees
        # By constraint: the rows that hold its limit, and what one unit of that limit is in each.
        self.limit_rows: list[list[tuple[Any, float]] | None] = []
        self.cost: Term = None  # the objective's expression, if that is a schedule's true cost
        self.parts: list[Callable[..., None]] = []  # the built-in ones that it has, or will have
        self.built_in_rows: list[Relation] = []  # those that the parts wrote
        self.is_outline = self._is_in_part = False

    @classmethod
    def of(cls, block: pyo.Block) -> Self:
        """The model that has been written on a block."""
        model = block.context.model
        if not isinstance(model, cls):
            raise OptionError(f"The block holds no {cls.__name__}. Make one in the formulation's build.")
        return model

    def variables(self, name: str, indices: Iterable[Any], **domain: Any) -> Variables:
        """Add a Pyomo variable, binary unless `within` or `bounds` says otherwise."""
        indices = list(indices)
        check_time()
        dimen = len(indices[0]) if indices and isinstance(indices[0], tuple) else 1 if indices else None
        variable = pyo.Var(pyo.Set(initialize=indices, dimen=dimen), **(domain or {"within": pyo.Binary}))
        self.block.add_component(name, variable)
        return Variables(variable.items())

    def constraint(self, indices: Iterable[Any] | None = None) -> Callable[[Rule], Rule]:
        """Decorate a function of an index that returns a relation, to write one row for each index.

        The rows take the function's name. One with no variable in it is left out if it holds. With no
        indices it writes one row, however often the name is used.
        """

        def write(rule: Rule) -> Rule:
            rows = vars(self.block).get(rule.__name__)
            if rows is None:
                self.block.add_component(rule.__name__, rows := pyo.Constraint(pyo.Any))
            is_new = not len(rows)
            for index in [len(rows)] if indices is None else indices:
                check_time()
                if not is_new and index in rows:
                    raise OptionError(
                        f"The row {rule.__name__}[{index}] exists. Give the function another name."
                    )
                relation = (
                    rule() if indices is None else rule(*index) if type(index) is tuple else rule(index)
                )
                if relation is not True:
                    rows[index] = pyo.Constraint.Infeasible if relation is False else relation
                    if self._is_in_part:
                        self.built_in_rows.append(relation)
            return rule

        return write

    def write_part(self, part: Callable[..., None]) -> None:
        """Now, or when the outline is completed. With a changed budget or sizes, its rows are the user's."""
        is_built_in = self.has_true_sizes
        if not is_built_in:
            self.complete()
        else:
            self.parts.append(part)
        if not self.is_outline:
            outer, self._is_in_part = self._is_in_part, is_built_in
            try:
                part(self)
            finally:
                self._is_in_part = outer

    @property
    def has_true_sizes(self) -> bool:
        scale = self.scale
        return (self.budget, self.size, self.workspace) == (scale.capacity, scale.sizes, scale.workspaces)

    def complete(self) -> bool:
        """Write what an outline has put off. Returns whether it was one."""
        return False

    @abstractmethod
    def keeping(self, tensors: Sequence[int]) -> Iterator[Relation]:
        """Rows that hold these tensors in RAM from their first run to their last read."""

    @abstractmethod
    def fitting_in(self, phase: Phase) -> Iterator[Relation]:
        """Rows that hold RAM to a phase's budget."""

    @abstractmethod
    def budget_limits(self) -> Iterator[Any]:
        """The rows whose constant, and the variables whose upper bound, is the budget."""

    def assign_counters(self) -> None:
        """Call this once the other variables have been given a schedule's values."""
        for count, seen in self.counters:
            count.set_value(max(0.0, pyo.value(seen)))
        if self.channels is not None:
            self.channels.assign()

    def _seal(self) -> None:
        """Mark the end of a built-in relaxation's writing, so that what a subclass adds is noticed."""
        if self.context._tracks_changes:
            self.context._sealed = signature_of(self.block)
