"""What is known of a call before it runs."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from remat_opt.torch.devices import device_of, is_tuned
from remat_opt.torch.optimizers import signature
from remat_opt.torch.planning.memo import Look
from remat_opt.torch.planning.records import Beside
from remat_opt.torch.private.autograd import is_transformed, next_sequence_number
from remat_opt.torch.private.checkpoints import has_own_hooks
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.runtime.ledger import Ledger
from remat_opt.torch.settings import Settings
from remat_opt.torch.state import StatePaging
from remat_opt.torch.tape.footprint import Footprint
from remat_opt.torch.tape.members import Members
from remat_opt.torch.tensors import page_of, pools, tensors_on

_MOST_FOOTPRINTS = 8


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
    beside: Beside = Beside()  # noqa: RUF009  # what to expect
    is_training: bool = True  # the module's own flag
    is_open: bool = False  # the step goes on after the call that begins it


class Starts:
    """Walking a model's modules takes a tenth of a small step, so it is done again only when they change."""

    def __init__(self, settings: Settings, ledger: Ledger | None, paging: StatePaging) -> None:
        self._settings, self._ledger, self._paging = settings, ledger, paging
        self._called: list[weakref.ref[torch.nn.Module]] = []  # by a function, in earlier steps
        self._members: Members | None = None
        self._parameters: list[torch.Tensor] = []
        self._forget()

    def _forget(self, _: object = None) -> None:
        self._called = self._called if self._members is None else [*map(weakref.ref, self._members.roots)]
        self._members = None
        self._state: object = None
        self._parameters.clear()  # others hold the list, and must not keep a deleted model's weights
        self._footprints: dict[Hashable, Footprint] = {}  # by the device, and by which gradients exist
        self._devices: list[torch.Tensor] = []  # one parameter on each

    def of(self, model: torch.nn.Module | None, forward: Any, leaves: Sequence[Any]) -> Start:
        """`model` is None for a function, whose modules are taken to be those that it called last time."""
        method, owner = getattr(forward, "__name__", "function"), getattr(forward, "__self__", model)
        members = self._current(model, [owner, *leaves] if model is None else [])
        arguments = [x for x in leaves if isinstance(x, torch.Tensor)]
        device = device_of([*self._devices, *arguments])
        if not members.parameters and device.type == "cpu":
            device = _device_in_use()
        if pools or self._paging.pool is not None or self._settings.page_state:
            self._paging.meet(members.parameters, device, is_parallel=members.is_parallel)
        footprint = self._footprint(members, device).with_arguments(
            [*arguments, *(tensors_on(leaves) if self._ledger else ())]
        )
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        is_module, is_training = isinstance(owner, torch.nn.Module), getattr(owner, "training", None)
        state = (
            is_module and (id(owner), is_training, footprint.trained),
            self._paging.pool is not None and tuple([x.requires_grad for x in self._parameters]),
            is_transformed(),
            has_own_hooks(),
        )
        shapes = is_tuned(device) and tuple([x.shape for x in arguments])  # each has kernels of its own
        look = Look.of(
            leaves, (device, autocast, state, method, shapes), has_gradients=footprint.gradients > 0
        )
        name = type(owner if model is None else model).__name__ if is_module or model is not None else method
        sequence = next_sequence_number()
        start = Start(name, members, self._parameters, device, footprint, footprint.total, look, sequence)
        start.is_training = is_training is not False
        return start

    def footprint_now(self, device: torch.device) -> Footprint | None:
        """Between steps."""
        if self._members is None:
            return None
        return self._footprint(self._current(self._members.model(), []), device).with_arguments(())

    def _footprint(self, members: Members, device: torch.device) -> Footprint:
        paged = tuple([page_of(x) is None for x in self._parameters if pools])
        key = device, paged, self._paging.window, *[x.is_leaf and x.grad is None for x in self._parameters]
        if key not in self._footprints:
            if len(self._footprints) >= _MOST_FOOTPRINTS:
                self._footprints.clear()
            self._footprints[key] = Footprint(members, device, self._settings, self._ledger, self._paging)
        return self._footprints[key]

    def _current(self, model: torch.nn.Module | None, candidates: list[Any]) -> Members:
        members = self._members
        given = [x for x in candidates if isinstance(x, torch.nn.Module)]
        modules = given if model is None else [model]
        is_known = members and self._state is not None and all(id(x) in members.layers for x in modules)
        if not (members and is_known and members.is_unchanged() and self._state == _state_of(members)):
            self._forget()
            earlier = [x for each in self._called if model is None and (x := each()) is not None]
            members = self._members = Members(model, self._forget)
            for module in (*earlier, *given):
                if id(module) not in members.layers:
                    members.add(module)
            tensors = (*members.parameters.values(), *members.buffers.values())
            is_simple = not members.is_distributed and all(not is_lazy(x) and is_plain(x) for x in tensors)
            self._state = _state_of(members) if is_simple else None
            self._parameters, self._footprints = list(members.parameters.values()), {}
            self._devices = list({x.device: x for x in self._parameters}.values())
        return members


def _state_of(members: Members) -> list[Any]:
    """All that a footprint reads of the tensors, but for their gradients."""
    found: list[Any] = [
        (id(x.untyped_storage()), x.nbytes, x.requires_grad) for x in members.parameters.values()
    ]
    return found + [(id(x.untyped_storage()), x.nbytes) for x in members.buffers.values()] + signature()


def _device_in_use() -> torch.device:
    """For a function that has not yet shown its modules."""
    if torch.cuda.is_initialized() and torch.cuda.memory_allocated():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
