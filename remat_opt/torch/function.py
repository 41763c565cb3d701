"""The wrapped function."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.torch.runner import Runner


class PlannedFunction:
    """Calls the function by a plan. One budget covers all the modules that it calls."""

    def __init__(self, function: Callable[..., Any], runner: Runner) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._runner = function, runner

    @property
    def plan(self) -> Result | None:
        """The plan of the latest call with gradients, or of the example."""
        return self._runner.plan

    @property
    def graph(self) -> Graph | None:
        """The graph that `plan` is for."""
        return self._runner.graph

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner.run(None, self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)
