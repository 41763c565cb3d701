"""One call of a model as a flat list of tensors, and what its graph depends on apart from Python state."""

import enum
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from remat_opt.torch.devices import device_of
from remat_opt.torch.traced.sites import Sites
from remat_opt.torch.traced.sizes import Sizes
from remat_opt.torch.traced.switches import switches

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)


class Slot(NamedTuple):
    """A name under which a module holds a tensor. A tied tensor has several."""

    layer: str
    store: dict[str, Any]
    name: str
    position: int

    @property
    def path(self) -> str:
        return f"{self.layer}.{self.name}" if self.layer else self.name


class Call:
    """`tensors` holds the parameters, then the buffers, then the tensors among the arguments."""

    def __init__(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        stands_for: torch.device | str | None = None,
    ) -> None:
        self.model, self.forward, self._stands_for = model, forward, stands_for
        self.modules = list(model.named_modules())  # walked once, since this runs at every step
        self.tensors: list[torch.Tensor] = []
        self.slots: list[Slot] = []
        self._positions: dict[int, int] = {}
        for layer, module in self.modules:
            for name, tensor in module._parameters.items():
                self._hold(layer, module._parameters, name, tensor)
        self.parameters = len(self.tensors)
        for layer, module in self.modules:
            for name, tensor in module._buffers.items():
                self._hold(layer, module._buffers, name, tensor)
            # A tensor held as a plain attribute is as much state as a registered one.
            if torch.Tensor in map(type, vars(module).values()):
                for name, x in vars(module).items():
                    if type(x) is torch.Tensor and not x.requires_grad:
                        self._hold(layer, vars(module), name, x)
        self.state = len(self.tensors)
        self._keywords = tuple(kwargs)
        self._leaves, self._structure = pytree.tree_flatten((tuple(args), dict(sorted(kwargs.items()))))
        for leaf in self._leaves:
            if isinstance(leaf, torch.Tensor):
                self._positions.setdefault(id(leaf), len(self.tensors))
                self.tensors.append(leaf)
            elif not isinstance(leaf, PLAIN):
                raise self.sites.entry.refusal(
                    f"an argument is a {type(leaf).__name__}, which a plan cannot follow",
                    "Pass tensors, numbers and strings, in lists, tuples or dicts",
                )
        # The first position of each argument, which differs from its own if it was passed twice.
        self._aliases = tuple(self._positions[id(x)] for x in self.tensors[self.state :])

    def _hold(self, layer: str, store: dict[str, Any], name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None:
            return
        position = self._positions.setdefault(id(tensor), len(self.tensors))
        if position == len(self.tensors):
            self.tensors.append(tensor)
        self.slots.append(Slot(layer, store, name, position))
        if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            site = self.sites.of_layer(layer)
            raise site.refusal(f"{name} has no shape yet", "Run a lazy model once under no_grad")

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.modules, self.forward)

    @cached_property
    def sizes(self) -> Sizes:
        """The shapes to trace for: its own, unless others are set."""
        return Sizes(self.tensors)

    @property
    def trained(self) -> list[torch.Tensor]:
        """Dynamo passes a model's parameters as arguments."""
        arguments = (x for x in self.tensors[self.state :] if isinstance(x, torch.nn.Parameter))
        return [x for x in (*self.tensors[: self.parameters], *arguments) if x.requires_grad]

    @cached_property
    def device(self) -> torch.device:
        if self._stands_for is not None and any(x.is_meta for x in self.tensors):
            return torch.device(self._stands_for)
        return device_of(self.tensors)

    def name_of(self, position: int) -> str:
        return next((slot.path for slot in self.slots if slot.position == position), "an argument")

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's own, with a stand-in for each tensor."""
        rest = (tensors[position] for position in self._aliases)
        leaves = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return args, {name: kwargs[name] for name in self._keywords}

    @contextmanager
    def holding(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """The model holds stand-ins for the length of the block."""
        try:
            for slot in self.slots:
                slot.store[slot.name] = tensors[slot.position]
            yield
        finally:
            for slot in self.slots:
                slot.store[slot.name] = self.tensors[slot.position]

    def replaced(
        self, tensors: Sequence[torch.Tensor], derived: Container[tuple[int, str]]
    ) -> list[tuple[Slot, Any]]:
        """The slots where the model has put something else in place of a stand-in."""
        held = ((slot, slot.store.get(slot.name)) for slot in self.slots)
        return [
            (slot, value)
            for slot, value in held
            if value is not tensors[slot.position] and (id(slot.store), slot.name) not in derived
        ]

    def key(self) -> tuple[Any, ...]:
        """Equal for calls that one trace serves, if it has their sizes and its guards hold."""
        return (
            id(self.model),
            self.forward if isinstance(self.forward, MethodType) else id(self.forward),
            tuple((x.dim(), x.dtype, x.device, x.requires_grad) for x in self.tensors),
            tuple((slot.layer, slot.name, slot.position) for slot in self.slots),
            tuple(None if isinstance(leaf, torch.Tensor) else (type(leaf), leaf) for leaf in self._leaves),
            (self._structure, self._keywords, self._aliases),
            switches(self.device),
        )
