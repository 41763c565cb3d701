"""The options of `trace` and `wrap` that both executors follow."""

import os
from dataclasses import dataclass

import torch

from remat_opt._support.files import PathLike
from remat_opt._support.units import parse_budget, require_number
from remat_opt.errors import OptionError, unknown

_COSTS = ("measure", "estimate")


@dataclass(frozen=True, kw_only=True)
class Settings:
    costs: str | None = None
    loss_only: bool = True
    optimizer_states: int = 0
    accumulate_gradients: bool = False
    reserve: int | str = 0
    device: torch.device | str | None = (
        None  # where the model goes, or what one on the meta device stands for
    )
    page_directory: PathLike | None = None
    page_state: bool | None = None
    split: bool | None = None
    optimizer_in_backward: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        if self.page_directory is not None:  # the program may change its folder later
            object.__setattr__(self, "page_directory", os.path.abspath(self.page_directory))
        if self.costs not in (None, *_COSTS):
            raise OptionError(unknown("costs", self.costs, _COSTS))
        for name in ("split", "page_state"):
            if (value := getattr(self, name)) is not None and not isinstance(value, bool):
                raise OptionError(f"{name} is {value!r}. Give True, False, or None for where it is needed.")
        if not isinstance(self.compile, bool):
            raise OptionError(f"compile is {self.compile!r}. Give True or False.")
        require_number("optimizer_states", self.optimizer_states, least=0, whole=True)
        if not isinstance(parse_budget(self.reserve), int):
            raise OptionError(f"reserve is {self.reserve!r}. Give a size, such as '1GiB'.")
        try:
            torch.device(self.device or "cpu")
        except (RuntimeError, TypeError):
            raise OptionError(f"device is {self.device!r}. Name one, such as 'cuda' or 'cpu'.") from None

    def require_traceable(self) -> None:
        for name in ("split", "page_state", "optimizer_in_backward"):
            if getattr(self, name):
                raise OptionError(
                    f"{name}=True needs the tape, and this call needs the traced executor: for the meta "
                    "device, reordering, constraints, a traced plan or the backend. Leave one out."
                )

    def reserved_bytes(self, trained: int, state: int = 0, coming: int = 0) -> int:
        """The room to leave, given the bytes of trained parameters and of state that exists or is coming."""
        for_state = max(self.optimizer_states * trained - state, coming)
        return int(parse_budget(self.reserve)) + for_state + self.accumulate_gradients * trained
