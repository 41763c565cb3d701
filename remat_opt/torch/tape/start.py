"""What is known of a call before it runs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from remat_opt.torch.devices import device_of
from remat_opt.torch.settings import Settings
from remat_opt.torch.tape.footprint import Footprint
from remat_opt.torch.tape.members import Members
from remat_opt.torch.tape.memo import Look


class Start:
    """`model` is None for a function, whose modules are taken to be `modules` until it calls others."""

    def __init__(
        self,
        model: torch.nn.Module | None,
        forward: Any,
        leaves: Sequence[Any],
        modules: Iterable[object],
        settings: Settings,
        *,
        notices_gradients: bool,
    ) -> None:
        method = getattr(forward, "__name__", "function")
        self.name = method if model is None else type(model).__name__
        members = self.members = Members(model)
        for module in (getattr(forward, "__self__", None), *leaves, *modules) if model is None else ():
            if isinstance(module, torch.nn.Module) and id(module) not in members.layers:
                members.add(module)
        arguments = [x for x in leaves if isinstance(x, torch.Tensor)]
        self.device = device_of([*members.parameters.values(), *arguments])
        if not members.parameters and self.device.type == "cpu":
            self.device = _device_in_use()
        self.footprint = Footprint(
            members, arguments, self.device, settings, notices_gradients=notices_gradients
        )
        self.initial_bytes = self.footprint.total
        autocast = torch.is_autocast_enabled(self.device.type) and torch.get_autocast_dtype(self.device.type)
        state = model is not None and (model.training, self.footprint.trained)
        self.look = Look.of(
            leaves, (self.device, autocast, state, method), has_gradients=self.footprint.gradients > 0
        )
        self.sequence: int = torch.autograd._get_sequence_nr()
        self.budget: int | None = None  # in bytes, where it is absolute
        self.top = 0  # the id of the frame that makes the call


def _device_in_use() -> torch.device:
    """For a function that has not yet shown its modules."""
    if torch.cuda.is_initialized() and torch.cuda.memory_allocated():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
