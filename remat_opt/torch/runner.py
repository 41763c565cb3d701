"""Choosing the executor for each call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from remat_opt.frontend import Planner
from remat_opt.graph import Graph
from remat_opt.result import Result
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced import TracedExecutor


class Runner:
    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner, self._settings = planner, settings
        self._traced = TracedExecutor(planner, settings)

    @property
    def plan(self) -> Result | None:
        return self._traced.plan

    @property
    def graph(self) -> Graph | None:
        return self._traced.graph

    def prepare(
        self, model: Any, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._traced.prepare(model, forward, args, kwargs)

    def run(
        self, model: Any, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return self._traced.run(model, forward, args, kwargs)

    def __reduce__(self) -> Any:
        return Runner, (self._planner, self._settings)
