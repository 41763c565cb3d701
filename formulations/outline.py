"""A model in outline: a subclass's own rows, with the built-in ones put off until something needs them.

The whole model of a real graph takes seconds to write, and a borrowed plan and bound often settle the solve
without it. An outline has only those of R and S that the subclass names. Any other look completes it first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import pyomo.core as pyo

from remat_opt.formulations.context import Pair, ScheduleModel, Term, Variables

_Arguments = ParamSpec("_Arguments")
_Model = TypeVar("_Model", bound=ScheduleModel)
_LOOKS = (
    "clone",
    "collect_ctypes",
    "component",
    "component_data_objects",
    "component_map",
    "component_objects",
    "del_component",
    "pprint",
    "write",
)


def built_in_part(
    write: Callable[Concatenate[_Model, _Arguments], None],
) -> Callable[Concatenate[_Model, _Arguments], None]:
    """Marks a function whose rows only say that a schedule is valid, unless it is given options."""

    @wraps(write)
    def part(m: _Model, /, *arguments: _Arguments.args, **options: _Arguments.kwargs) -> None:
        if any(x is not None and x is not False for x in (*arguments, *options.values())):
            m.complete()
            write(m, *arguments, **options)
        else:
            m.write_part(write)

    return part


class Named(Mapping[Pair, Term]):
    """A family of variables, by stage and item, that makes each when it is first named."""

    def __init__(self, by_stage: Sequence[Sequence[int]], domain: Any) -> None:
        self.made, self._by_stage = Variables(), by_stage
        self._items = cache(lambda t: set(by_stage[t] if t in range(len(by_stage)) else ()))
        self._indices = pyo.Set(dimen=2)
        self._component = pyo.Var(self._indices, within=domain, dense=False)
        self._component.construct()

    def __getitem__(self, index: Pair) -> Term:
        if index not in self.made and index in self:
            self._indices.add(index)
            self.made[index] = self._component[index]
        return self.made[index]

    def __contains__(self, index: Any) -> bool:
        return type(index) is tuple and len(index) == 2 and index[1] in self._items(index[0])

    def __iter__(self) -> Iterator[Pair]:
        return ((t, item) for t, items in enumerate(self._by_stage) for item in items)

    def __len__(self) -> int:
        return sum(map(len, self._by_stage))

    def assign(self, value: Callable[..., float]) -> None:
        self.made.assign(value)

    def add_to(self, block: pyo.Block, name: str) -> Variables:
        """With all its variables."""
        self._indices.set_value(list(self))
        block.add_component(name, self._component)
        self.made = Variables((index, self._component[index]) for index in self)
        return self.made


class OutlinedBlock(pyo.ConcreteModel):
    """While a subclass builds, looking for a component that is not there, or at all of them, completes it."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and self._complete():
            return getattr(self, name)
        return super().__getattr__(name)

    def _complete(self) -> bool:
        context = vars(self).get("context")
        return bool(context and context._outlines and context.model and context.model.complete())


def _after_completing(name: str) -> Callable[..., Any]:
    def look(block: OutlinedBlock, *arguments: Any, **options: Any) -> Any:
        block._complete()
        return getattr(pyo.ConcreteModel, name)(block, *arguments, **options)

    return look


for _name in _LOOKS:
    setattr(OutlinedBlock, _name, _after_completing(_name))
