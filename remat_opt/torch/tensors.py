"""Tensors apart from their values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import torch

from remat_opt.torch.devices import block_bytes
from remat_opt.torch.private.modes import without_function_modes
from remat_opt.torch.private.tensors import is_plain, local_part, stored_entries

_new_tuple = tuple.__new__
_NOT_DATA = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, type, ModuleType)
_OBJECT_DEPTH, _MOST_MEMBERS = 2, 1000

PAGE = "remat_opt_page"  # the attribute of a storage that holds paged state
pools: dict[Any, None] = {}  # those that have any, oldest first. Usually there are none, which spares looking


class Layout(NamedTuple):
    """How a tensor views its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        parts = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device
        return _new_tuple(cls, parts)

    @property
    def extent(self) -> int:
        """The elements from its first to its last."""
        spans = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else 1 + sum(spans)

    def view(self, storage: torch.UntypedStorage) -> torch.Tensor:
        blank = torch.empty(0, dtype=self.dtype, device=self.device)
        return blank.set_(storage, self.offset, self.shape, self.strides)

    def view_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of that tensor's storage."""
        if tensor.dtype is self[0]:
            return tensor.as_strided(self[1], self[2], self[3])
        return self.view(tensor.untyped_storage())

    def made_up(self, integers: int = 0) -> torch.Tensor:
        """Values to measure an operation on."""
        value = 0.5 if self.dtype.is_floating_point or self.dtype.is_complex else integers
        flat = torch.full((self.extent,), value, dtype=self.dtype, device=self.device)
        return flat.as_strided(self.shape, self.strides)


def flat(value: Any) -> Sequence[Any]:
    """What nested tuples and lists hold."""
    if not isinstance(value, tuple | list):
        return (value,)
    return [leaf for item in value for leaf in flat(item)]


def plain_tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in flat(value) if isinstance(x, torch.Tensor) and is_plain(x)]


def leaves_of(value: Any) -> Sequence[Any]:
    """What tuples, lists, mappings and dataclasses hold."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(type(value), "__dataclass_fields__"):
        value = [getattr(value, name, None) for name in value.__dataclass_fields__]
    return [x for item in value for x in leaves_of(item)] if isinstance(value, tuple | list) else (value,)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def tensors_on(objects: Iterable[Any]) -> list[torch.Tensor]:
    """Those among the attributes of objects, such as a graph library's batch, and of their attributes."""
    found: list[torch.Tensor] = []
    for _ in range(_OBJECT_DEPTH):
        owners = (x for x in objects if not isinstance(x, _NOT_DATA))
        objects = [
            *islice((y for x in owners for y in _members(getattr(x, "__dict__", None))), _MOST_MEMBERS)
        ]
        found += [x for x in objects if isinstance(x, torch.Tensor)]
    return found


def _members(value: Any, depth: int = 3) -> Iterator[Any]:
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _members(item, depth - 1)


def storage_bytes(tensor: torch.Tensor) -> int:
    """What the allocator may hand out for its storage."""
    return block_bytes(tensor.untyped_storage().nbytes(), tensor.device)


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements from the first to the last, and those between, as a vector with no history."""
    return tensor.data.as_strided([Layout.of(tensor).extent], [1])


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def resident_bytes(tensor: torch.Tensor, device: torch.device) -> int:
    """A slice of a larger tensor, such as a batch of a data set, counts as its own size."""
    tensor = local_part(tensor)
    if tensor.device != device or torch.nn.parameter.is_lazy(tensor):
        return 0
    if is_plain(tensor):
        return block_bytes(min(tensor.nbytes, tensor.untyped_storage().nbytes()), device)
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(resident_bytes(getattr(tensor, name), device) for name in tensor.__tensor_flatten__()[0])
    if tensor.layout == torch.strided or tensor.is_mkldnn:
        return int(tensor.numel() * tensor.element_size())
    return stored_entries(tensor) * int(tensor.element_size() + 8 * tensor.dim())


def page_of(tensor: torch.Tensor) -> Any:
    """None unless it is paged state, which its pool counts."""
    has_storage = pools and not torch.nn.parameter.is_lazy(tensor) and is_plain(tensor)
    return vars(tensor.untyped_storage()).get(PAGE) if has_storage else None


def pages_in(values: Sequence[Any]) -> list[Any]:
    with without_function_modes():
        found = (page_of(x) for x in flat(values) if isinstance(x, torch.Tensor))
        return [*dict.fromkeys(filter(None, found))]


def note_use(values: Sequence[Any]) -> None:
    """Bring in the paged state among them, for a use that no mode sees."""
    for page in pages_in(values):
        page.pool.use([page])
