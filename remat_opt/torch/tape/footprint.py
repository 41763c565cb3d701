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
from remat_opt.torch.tape.members import Members
from remat_opt.torch.tensors import plain_tensors, resident_bytes

# FSDP holds, of its largest unit: the weights, the next unit's, and the buffer that those arrive in; the
# gradients, and two buffers that they leave in.
_UNITS_IN_FLIGHT = 6
_SCALAR_BYTES = 16  # PyTorch makes tensors of the plain numbers in an operation, and autograd may save them


class Footprint:
    """It grows as the step reads tensors that were there before it.

    Without a `ledger`, it is as a saved plan knew it: with no earlier gradients and no optimizer.
    """

    def __init__(
        self, members: Members, device: torch.device, settings: Settings, ledger: Ledger | None
    ) -> None:
        self._members, self.device, self._settings, self._ledger = members, device, settings, ledger
        self._counted: dict[int, int] = {}  # the ids of tensors, and of storages with their bytes
        self._unit_weights: Counter[str] = Counter()
        self.state = self.coming_state = 0  # the optimizers', and what their first step will add
        self._in_ledger = self._read = 0
        self._roots, self.late = 0, 4 * _SCALAR_BYTES  # the part of `total` that the step itself makes
        self.resident = self.trained = self.gradients = 0
        self.total = self.inputs = self._parallel = 0
        self.count_members()

    def with_arguments(self, arguments: Iterable[torch.Tensor]) -> "Footprint":
        """A copy for one step."""
        own = copy.copy(self)
        own._counted, own._unit_weights = dict(self._counted), Counter()
        own.inputs = sum(map(own._count, arguments))
        own._add_up()
        own._in_ledger = 0 if self._ledger is None else self._ledger.overlap(own._counted)
        if self._ledger is not None and self.gradients:  # each step has new ones
            kept = plain_tensors([x.grad for x in self._members.parameters.values() if x.is_leaf])
            own._in_ledger += self._ledger.overlap({id(x.untyped_storage()): x.nbytes for x in kept})
        return own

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
        }
        return parts | {"reserves and libraries": max(0, self.total - sum(parts.values()))}

    def covers(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._counted

    def count_members(self) -> None:
        members = self._members
        if len(members.roots) > self._roots or not self.total:
            self._roots = len(members.roots)
            for parameter in members.parameters.values():
                self._count_parameter(parameter)
            for buffer in members.buffers.values():
                self._count(buffer)
            if self._ledger is not None:
                held, self.coming_state = state_of(members.parameters, self.device)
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
        if tensor.is_leaf and tensor.requires_grad and -id(tensor) not in self._counted:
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
        return sum(
            resident_bytes(x.grad, self.device) for x in parameters if x.is_leaf and x.grad is not None
        )

    @property
    def is_sharded(self) -> bool:
        return bool(self._unit_weights)

    def _count_parameter(self, parameter: torch.Tensor) -> None:
        size = self._count(parameter)
        if size and parameter.requires_grad:
            self.trained += size
            if self._ledger is not None and parameter.is_leaf and parameter.grad is not None:
                self.gradients += resident_bytes(parameter.grad, self.device)

    def _count(self, tensor: torch.Tensor) -> int:
        if id(tensor) in self._counted or torch.nn.parameter.is_lazy(tensor):
            return 0
        self._counted[id(tensor)], size = 0, resident_bytes(tensor, self.device)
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
        self.total = self.resident + self.late + self._parallel + gradients + reserved
