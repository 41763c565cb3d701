"""The wrapped model, which keeps a plan for each kind of call."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch._subclasses.fake_tensor import is_fake

from remat_opt.errors import OptionError, unknown
from remat_opt.files import PathLike
from remat_opt.frontend import Planner
from remat_opt.graph import Graph
from remat_opt.result import Result
from remat_opt.torch.call import Call
from remat_opt.torch.capture import Joint, capture
from remat_opt.torch.executor import Program
from remat_opt.torch.lowering import Lowered, lower
from remat_opt.units import parse_budget, require_number

_MOST_PLANS = 32
_COSTS = ("measure", "estimate")
# What makes the wrapper's parameters, buffers and state_dict the model's own.
_SHARED = (
    "_parameters",
    "_buffers",
    "_modules",
    "_non_persistent_buffers_set",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


@dataclass(frozen=True, kw_only=True)
class Tracing:
    """How a call becomes a graph."""

    costs: str | None
    loss_only: bool
    optimizer_states: int
    accumulate_gradients: bool
    reserve: int | str

    def __post_init__(self) -> None:
        if self.costs not in (None, *_COSTS):
            raise OptionError(unknown("costs", self.costs, _COSTS))
        require_number("optimizer_states", self.optimizer_states, least=0, whole=True)
        if not isinstance(parse_budget(self.reserve), int):
            raise OptionError(f"reserve is {self.reserve!r}. Give a size, such as '1GiB'.")

    def apply(self, call: Call, *, pages: bool = False, reorders: bool = False) -> tuple[Joint, Lowered]:
        joint = capture(call, loss_only=self.loss_only)
        has_values = not any(x.is_meta or is_fake(x) for x in call.tensors)
        trained = sum(x.nbytes for x in call.tensors[: call.parameters] if x.requires_grad)
        reserve = (
            int(parse_budget(self.reserve)) + (self.optimizer_states + self.accumulate_gradients) * trained
        )
        measured = has_values if self.costs is None else self.costs == "measure"
        return joint, lower(joint, call, measured=measured, reserve=reserve, pages=pages, reorders=reorders)


class PlannedModule(torch.nn.Module):
    """Calls the model by a plan. It shares the model's parameters, buffers and attributes."""

    _model: torch.nn.Module
    _programs: dict[Hashable, Program]

    def __init__(
        self, model: torch.nn.Module, planner: Planner, tracing: Tracing, page_directory: PathLike | None
    ) -> None:
        super().__init__()
        own: dict[str, Any] = {name: vars(model)[name] for name in _SHARED} | {
            "_model": model,
            "_programs": {},
        }
        for name, value in own.items():
            object.__setattr__(self, name, value)  # a module would register the model as its child
        self.training = model.training
        self._planner, self._tracing, self._page_directory = planner, tracing, page_directory

    @property
    def plan(self) -> Result | None:
        """The plan of the latest call with gradients, or of the example."""
        return next((program.plan for program in reversed(self._programs.values())), None)

    @property
    def graph(self) -> Graph | None:
        """The graph that `plan` is for."""
        return next((program.lowered.graph for program in reversed(self._programs.values())), None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            call = Call(self._model, args, kwargs)
            if any(tensor.requires_grad for tensor in call.tensors):
                return self._program_for(call)(call.tensors)
        return self._model(*args, **kwargs)

    def _program_for(self, call: Call) -> Program:
        key = call.key()
        program = self._programs.pop(key, None)
        if program is None:
            joint, lowered = self._tracing.apply(
                call, pages=self._planner.pages, reorders=self._planner.reorders
            )
            program = Program(
                joint, lowered, self._planner.plan(lowered.graph), call.device, self._page_directory
            )
        self._programs[key] = program
        if len(self._programs) > _MOST_PLANS:
            del self._programs[next(iter(self._programs))]
        return program

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        self.training = mode
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._model._apply(*args, **kwargs)
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_model" not in vars(self):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_the_models = "_model" in vars(self) and name not in vars(self) and hasattr(self._model, name)
        if is_the_models:
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_programs": {}}  # traces cannot be copied, so a copy plans again
