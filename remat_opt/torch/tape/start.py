"""What is known of a call before it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from remat_opt.torch.devices import device_of, is_tuned
from remat_opt.torch.planning.memo import Look
from remat_opt.torch.private.autograd import is_transformed, next_sequence_number
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.settings import Settings
from remat_opt.torch.tape.footprint import Footprint
from remat_opt.torch.tape.members import Members


@dataclass
class Start:
    name: str
    members: Members
    parameters: list[torch.Tensor]  # the same list for as long as they stay the same
    device: torch.device
    footprint: Footprint
    initial_bytes: int
    look: Look
    sequence: int  # autograd's count of nodes
    budget: int | None = None  # in bytes, where it is absolute
    top: int = 0  # the id of the frame that makes the call


class Starts:
    """Walking a model's modules takes a tenth of a small step, so it is done again only when they change."""

    def __init__(self, settings: Settings, *, notices_gradients: bool) -> None:
        self._settings, self._notices_gradients = settings, notices_gradients
        self._forget()

    def _forget(self, _: object = None) -> None:
        self._members: Members | None = None
        self._state: object = None
        self._parameters: list[torch.Tensor] = []
        self._footprints: dict[torch.device, Footprint] = {}
        self._devices: list[torch.Tensor] = []  # one parameter on each

    def of(self, model: torch.nn.Module | None, forward: Any, leaves: Sequence[Any]) -> Start:
        """`model` is None for a function, whose modules are taken to be those that it called last time."""
        method = getattr(forward, "__name__", "function")
        members = self._current(model, [getattr(forward, "__self__", None), *leaves] if model is None else [])
        arguments = [x for x in leaves if isinstance(x, torch.Tensor)]
        device = device_of([*self._devices, *arguments])
        if not members.parameters and device.type == "cpu":
            device = _device_in_use()
        if device not in self._footprints:
            self._footprints[device] = Footprint(members, device, self._settings, self._notices_gradients)
        footprint = self._footprints[device].with_arguments(arguments)
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        state = model is not None and (model.training, footprint.trained), is_transformed()
        shapes = is_tuned(device) and tuple([x.shape for x in arguments])  # each has kernels of its own
        look = Look.of(
            leaves, (device, autocast, state, method, shapes), has_gradients=footprint.gradients > 0
        )
        name = method if model is None else type(model).__name__
        sequence = next_sequence_number()
        return Start(name, members, self._parameters, device, footprint, footprint.total, look, sequence)

    def _current(self, model: torch.nn.Module | None, candidates: list[Any]) -> Members:
        members = self._members
        given = [x for x in candidates if isinstance(x, torch.nn.Module)]
        modules = given if model is None else [model]
        is_known = members and self._state is not None and all(id(x) in members.layers for x in modules)
        if not (members and is_known and members.is_unchanged() and self._state == _state_of(members)):
            earlier = members.roots if members is not None and model is None else []
            members = self._members = Members(model, self._forget)
            for module in (*given, *earlier):
                if id(module) not in members.layers:
                    members.add(module)
            tensors = (*members.parameters.values(), *members.buffers.values())
            is_simple = not members.is_distributed and all(not is_lazy(x) and is_plain(x) for x in tensors)
            self._state = _state_of(members) if is_simple else None
            self._parameters, self._footprints = list(members.parameters.values()), {}
            self._devices = list({x.device: x for x in self._parameters}.values())
        return members


def _state_of(members: Members) -> list[Any]:
    """All that a footprint reads of the tensors."""
    found: list[Any] = [
        (id(x.untyped_storage()), x.nbytes, x.requires_grad, x.grad is None)
        for x in members.parameters.values()
    ]
    return found + [(id(x.untyped_storage()), x.nbytes) for x in members.buffers.values()]


def _device_in_use() -> torch.device:
    """For a function that has not yet shown its modules."""
    if torch.cuda.is_initialized() and torch.cuda.memory_allocated():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
