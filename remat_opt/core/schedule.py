"""A schedule: the steps that compute, free and page tensors."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from remat_opt.errors import PlanError, unknown

ACTIONS = ("compute", "free", "page_out", "page_in")
COMPUTE, FREE, PAGE_OUT, PAGE_IN = range(4)


class Step(NamedTuple):
    action: str
    node: int | str


class Schedule(Sequence[Step]):
    """An immutable sequence of `(action, node id)` steps."""

    def __init__(self, steps: Iterable[Sequence[Any]] = ()) -> None:
        if not isinstance(steps, Iterable):
            raise PlanError(f"A schedule is a list of steps, not {steps!r}. Check the result's status first.")
        positions: dict[int | str, int] = {}
        actions, nodes = [], []
        for number, step in enumerate(steps):
            action, node = _checked(number, step)
            actions.append(action)
            nodes.append(positions.setdefault(node, len(positions)))
        self._store(np.array(actions, np.int8), np.array(nodes, np.int64), tuple(positions))

    @classmethod
    def _from_arrays(
        cls, actions: NDArray[np.int8], nodes: NDArray[np.int64], ids: tuple[int | str, ...]
    ) -> "Schedule":
        schedule = cls.__new__(cls)
        schedule._store(actions, nodes, ids)
        return schedule

    def _store(self, actions: NDArray[np.int8], nodes: NDArray[np.int64], ids: tuple[int | str, ...]) -> None:
        self._actions, self._nodes, self._ids = actions, nodes, ids

    def _arrays(self, ids: tuple[int | str, ...]) -> tuple[NDArray[np.int8], NDArray[np.int64]]:
        """The actions, and each step's position in `ids`: -1 where the node is not among them."""
        if ids is self._ids:
            return self._actions, self._nodes
        positions = {node: position for position, node in enumerate(ids)}
        translation = np.array([positions.get(node, -1) for node in self._ids], np.int64)
        return self._actions, translation[self._nodes]

    def __len__(self) -> int:
        return len(self._actions)

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> "Schedule": ...
    def __getitem__(self, index: int | slice) -> "Step | Schedule":
        if isinstance(index, slice):
            return self._from_arrays(self._actions[index].copy(), self._nodes[index].copy(), self._ids)
        return Step(ACTIONS[self._actions[index]], self._ids[self._nodes[index]])

    def __iter__(self) -> Iterator[Step]:
        for action, node in zip(self._actions.tolist(), self._nodes.tolist(), strict=True):
            yield Step(ACTIONS[action], self._ids[node])

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Sequence) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"<Schedule of {len(self):,} steps>"


def as_schedule(steps: Iterable[Sequence[Any]]) -> Schedule:
    return steps if isinstance(steps, Schedule) else Schedule(steps)


def _checked(number: int, step: Any) -> tuple[int, int | str]:
    if not isinstance(step, list | tuple) or len(step) != 2:
        raise PlanError(f"Step {number} is {step!r}. Write it as [action, node id].")
    action, node = step
    if action not in ACTIONS:
        raise PlanError(f"Step {number}: {unknown('action', action, ACTIONS)}")
    if isinstance(node, bool) or not isinstance(node, str | int | Integral):
        raise PlanError(f"Step {number} names the node {node!r}. A node id is a string or an integer.")
    return ACTIONS.index(action), node if isinstance(node, str) else int(node)
