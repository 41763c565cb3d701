"""The bytes that are resident all through a step: `fixed_ram`."""

import copy
from collections import Counter
from collections.abc import Iterable

import torch

from remat_opt.torch.devices import block_bytes, library_bytes
from remat_opt.torch.private.parallel import bucket_bytes, unreduced_sizes
from remat_opt.torch.private.tensors import is_plain, local_part, whole_of
from remat_opt.torch.settings import Settings
from remat_opt.torch.tape.members import Members
from remat_opt.torch.tensors import resident_bytes

# FSDP holds, of its largest unit: the weights, the next unit's, and the buffer that those arrive in; the
# gradients, and two buffers that they leave in.
_UNITS_IN_FLIGHT = 6
_SCALAR_BYTES = 16  # PyTorch makes tensors of the plain numbers in an operation, and autograd may save them


class Footprint:
    """It grows as the step reads tensors that were there before it."""

    def __init__(
        self, members: Members, device: torch.device, settings: Settings, notices_gradients: bool
    ) -> None:
        self._members, self._device, self._settings = members, device, settings
        self._counted: set[int] = set()  # ids of tensors, and of storages
        self._unit_weights: Counter[str] = Counter()
        self._notices_gradients = notices_gradients
        self._roots, self.late = 0, 4 * _SCALAR_BYTES  # the part of `total` that the step itself makes
        self.resident = self.trained = self.gradients = 0
        self.total = self.inputs = self._parallel = 0
        self.count_members()

    def with_arguments(self, arguments: Iterable[torch.Tensor]) -> "Footprint":
        """A copy for one step."""
        own = copy.copy(self)
        own._counted, own._unit_weights = set(self._counted), Counter()
        own.inputs = sum(map(own._count, arguments))
        own._add_up()
        return own

    def count_members(self) -> None:
        members = self._members
        if len(members.roots) > self._roots or not self.total:
            self._roots = len(members.roots)
            for parameter in members.parameters.values():
                self._count_parameter(parameter)
            for buffer in members.buffers.values():
                self._count(buffer)
            if members.is_distributed:
                self._parallel = bucket_bytes(members.roots, self.trained, self.gradients)
                self._parallel += sum(block_bytes(x, self._device) for x in unreduced_sizes(members.roots))
            self._add_up()

    def count_read(self, tensor: torch.Tensor, unit: str | None) -> None:
        if id(storage := tensor.untyped_storage()) not in self._counted:
            base = whole_of(tensor)
            if not isinstance(base, torch.nn.Parameter):
                self._count(tensor)
            elif unit is None:
                self._count_parameter(base)
            else:
                self._unit_weights[unit] += resident_bytes(base, self._device)
            self._counted.add(id(storage))
            self._add_up()

    def count_cast(self, tensor: torch.Tensor) -> None:
        """Autocast keeps its cast of a trained weight until it is switched off."""
        if tensor.is_leaf and tensor.requires_grad and -id(tensor) not in self._counted:
            self._counted.add(-id(tensor))
            self.late += block_bytes(2 * tensor.numel(), self._device)
            self._add_up()

    def count_scalar(self) -> None:
        self.late += _SCALAR_BYTES
        self.total += _SCALAR_BYTES

    def counts(self, tensor: torch.Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._counted

    def existing_gradients(self) -> int:
        """As they are now, which may be after another backward pass."""
        parameters = self._members.parameters.values()
        return sum(
            resident_bytes(x.grad, self._device) for x in parameters if x.is_leaf and x.grad is not None
        )

    @property
    def is_sharded(self) -> bool:
        return bool(self._unit_weights)

    def _count_parameter(self, parameter: torch.Tensor) -> None:
        size = self._count(parameter)
        if size and parameter.requires_grad:
            self.trained += size
            if self._notices_gradients and parameter.is_leaf and parameter.grad is not None:
                self.gradients += resident_bytes(parameter.grad, self._device)

    def _count(self, tensor: torch.Tensor) -> int:
        if id(tensor) in self._counted or torch.nn.parameter.is_lazy(tensor):
            return 0
        self._counted.add(id(tensor))
        if is_plain(local := local_part(tensor)):
            self._counted.add(id(local.untyped_storage()))
        size = resident_bytes(tensor, self._device)
        self.resident += size
        return size

    def _add_up(self) -> None:
        settings = self._settings
        gradients = 0 if settings.accumulate_gradients else self.gradients  # or they are reserved
        if self.is_sharded:
            gradients = self.trained + _UNITS_IN_FLIGHT * max(self._unit_weights.values())
        reserved = settings.reserved_bytes(self.trained) + library_bytes(self._device)
        self.total = self.resident + self.late + self._parallel + gradients + reserved
