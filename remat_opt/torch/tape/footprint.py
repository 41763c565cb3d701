"""The bytes that are resident all through a step: `fixed_ram`."""

import copy
from collections import Counter
from collections.abc import Iterable

import torch

from remat_opt.torch.devices import block_bytes, library_bytes
from remat_opt.torch.optimizers import state_of
from remat_opt.torch.private.parallel import bucket_bytes, unreduced_sizes
from remat_opt.torch.private.tensors import is_plain, local_part, whole_of
from remat_opt.torch.runtime.ledger import Ledger
from remat_opt.torch.settings import Settings
from remat_opt.torch.state import PAGED_STATE, StatePaging, is_pageable, window_for
from remat_opt.torch.tape.members import Members
from remat_opt.torch.tensors import page_of, plain_tensors, resident_bytes

# FSDP holds, of its largest unit: the weights, the next unit's, and the buffer that those arrive in; the
# gradients, and two buffers that they leave in.
_UNITS_IN_FLIGHT = 6
_SCALAR_BYTES = 16  # PyTorch makes tensors of the plain numbers in an operation, and autograd may save them


class Footprint:
    """It grows as the step reads tensors that were there before it.

    Without a `ledger`, it is as a saved plan knew it: with no earlier gradients and no optimizer. Of paged
    state it has only the window that a step needs.
    """

    def __init__(
        self,
        members: Members,
        device: torch.device,
        settings: Settings,
        ledger: Ledger | None,
        paging: StatePaging,
    ) -> None:
        self._members, self.device, self._settings, self._ledger = members, device, settings, ledger
        self._paging, self._window = paging, 0
        self._supposes_paging = False
        self._counted: dict[int, int] = {}  # the ids of tensors, and of storages with their bytes
        self._unit_weights: Counter[str] = Counter()
        self.state = self.coming_state = 0  # the optimizers', and what their first step will add
        self._in_ledger = self._read = 0
        self._roots, self.late = 0, 4 * _SCALAR_BYTES  # the part of `total` that the step itself makes
        self.resident = self.trained = self.gradients = 0
        self.total = self.inputs = self._parallel = 0
        self._count_members()

    def with_arguments(self, arguments: Iterable[torch.Tensor]) -> "Footprint":
        """A copy for one step."""
        own = self._copy()
        own.inputs = sum(map(own._count, arguments))
        own._add_up()
        own._count_overlap()
        return own

    def _count_overlap(self) -> None:
        self._in_ledger = 0 if self._ledger is None else self._ledger.overlap(self._counted)
        if self._ledger is not None and self.gradients:  # each step has new ones
            kept = plain_tensors([x.grad for x in self._members.parameters.values() if x.is_leaf])
            self._in_ledger += self._ledger.overlap({id(x.untyped_storage()): x.nbytes for x in kept})

    def _copy(self) -> "Footprint":
        own = copy.copy(self)
        own._counted, own._unit_weights = dict(self._counted), Counter()
        return own

    def if_paged(self) -> "Footprint | None":
        """What it would be if its state were paged. None if that is so already, or cannot be."""
        if not self._paging.may_begin(self.device) or self._members.is_parallel:
            return None
        own = self._copy()
        own._supposes_paging = True
        own._count_again()
        return own if own._window else None

    def page_if_over(self, budget: float, *, is_trained: bool) -> bool:
        """Begin paging now if the state alone is too large, or the forward pass would have no room."""
        keeps_gradients = is_trained and not self._settings.optimizer_in_backward
        if self.total + (self.trained - self.gradients) * keeps_gradients <= budget:
            return False
        if (paged := self.if_paged()) is None or paged.total >= budget:
            return False
        self.begin_paging()
        return True

    def begin_paging(self) -> None:
        self._paging.begin(self.device)
        self._paging.meet(self._members.parameters, self.device, is_parallel=False)
        self._count_again()

    def _count_again(self) -> None:
        members = self._members
        held = state_of(members.parameters, self._bytes)[0] if self._ledger is not None else ()
        for tensor in (*members.parameters.values(), *members.buffers.values(), *held):
            if self._counted.pop(id(tensor), None) is not None and is_plain(tensor):
                self._counted.pop(id(tensor.untyped_storage()), None)
        self._roots = self.trained = self.gradients = self.state = 0
        self.resident = self.inputs + self._read
        self._count_members()
        self._count_overlap()

    def _bytes(self, tensor: torch.Tensor) -> int:
        """Those that are not paged."""
        if page_of(tensor) is not None or (self._supposes_paging and is_pageable(tensor, self.device)):
            return 0
        return resident_bytes(tensor, self.device)

    def beside(self) -> int:
        """The bytes of the ledger that are no part of it."""
        return 0 if self._ledger is None else max(0, self._ledger.live[self.device] - self._in_ledger)

    def parts(self) -> dict[str, int]:
        """Of the total, by what the user would call them."""
        parts = {
            "weights and buffers": self.resident - self.inputs - self.state - self._read,
            "optimizer state": self.state + self.coming_state,
            "inputs": self.inputs + self._read,
            "gradients of earlier steps": self.gradients,
            PAGED_STATE: self._window,
        }
        return parts | {"reserves and libraries": max(0, self.total - sum(parts.values()))}

    def covers(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._counted

    def count_members(self) -> None:
        """Those that the step has come upon."""
        if len(self._members.roots) > self._roots:
            self._paging.meet(self._members.parameters, self.device, is_parallel=self._members.is_parallel)
            self._count_members()

    def _count_members(self) -> None:
        members = self._members
        self._roots = len(members.roots)
        weights = members.parameters.values()
        pageable = (x for x in weights if is_pageable(x, self.device))
        self._window = window_for(pageable) if self._supposes_paging else self._paging.window
        for parameter in weights:
            self._count_parameter(parameter)
        for buffer in members.buffers.values():
            self._count(buffer)
        if self._ledger is not None:
            held, self.coming_state = state_of(members.parameters, self._bytes)
            self.state += sum(map(self._count, held))
        if members.is_distributed:
            self._parallel = bucket_bytes(members.roots, self.trained, self.gradients)
            self._parallel += sum(block_bytes(x, self.device) for x in unreduced_sizes(members.roots))
        self._add_up()

    def count_read(self, tensor: torch.Tensor, unit: str | None) -> None:
        if id(storage := tensor.untyped_storage()) not in self._counted:
            base = whole_of(tensor)
            if not isinstance(base, torch.nn.Parameter):
                self._read += self._count(tensor)
            elif unit is None:
                self._count_parameter(base)
            else:
                self._unit_weights[unit] += resident_bytes(base, self.device)
            self._counted.setdefault(id(storage), 0)
            self._add_up()

    def count_cast(self, tensor: torch.Tensor) -> None:
        """Autocast keeps its cast of a trained weight until it is switched off."""
        if tensor.is_leaf and tensor.requires_grad and -id(tensor) not in self._counted and not self._window:
            self._counted[-id(tensor)] = 0
            self.late += block_bytes(2 * tensor.numel(), self.device)
            self._add_up()

    def count_scalar(self) -> None:
        self.late += _SCALAR_BYTES
        self.total += _SCALAR_BYTES

    def counts(self, tensor: torch.Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._counted

    def counts_storage(self, storage: torch.UntypedStorage) -> bool:
        return id(storage) in self._counted

    def existing_gradients(self) -> int:
        """As they are now, which may be after another backward pass."""
        parameters = self._members.parameters.values()
        return sum(self._bytes(x.grad) for x in parameters if x.is_leaf and x.grad is not None)

    @property
    def is_sharded(self) -> bool:
        return bool(self._unit_weights)

    def _count_parameter(self, parameter: torch.Tensor) -> None:
        size = self._count(parameter)
        if size and parameter.requires_grad:
            self.trained += size
            if self._ledger is not None and parameter.is_leaf and parameter.grad is not None:
                self.gradients += self._bytes(parameter.grad)

    def _count(self, tensor: torch.Tensor) -> int:
        if id(tensor) in self._counted or torch.nn.parameter.is_lazy(tensor):
            return 0
        self._counted[id(tensor)], size = 0, self._bytes(tensor)
        if is_plain(local := local_part(tensor)):
            key = id(local.untyped_storage())
            self._counted[key] = self._counted.get(key, 0) + size
            self._in_ledger += 0 if self._ledger is None else self._ledger.overlap({key: size})
        self.resident += size
        return size

    def _add_up(self) -> None:
        settings = self._settings
        gradients = 0 if settings.accumulate_gradients else self.gradients  # or they are reserved
        if self.is_sharded:
            gradients = self.trained + _UNITS_IN_FLIGHT * max(self._unit_weights.values())
        reserved = settings.reserved_bytes(self.trained, self.state, self.coming_state)
        reserved += library_bytes(self.device)
        self.total = self.resident + self.late + self._parallel + gradients + reserved + self._window
