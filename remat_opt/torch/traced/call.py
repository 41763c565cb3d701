"""One call of a model as a flat list of tensors, and all else that its graph depends on."""

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from remat_opt.errors import TraceError
from remat_opt.torch.devices import device_of

Modules = list[tuple[str, torch.nn.Module]]

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)


class Call:
    """`tensors` holds the parameters, then the buffers, then the tensors among the arguments."""

    def __init__(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self.model, self.forward = model, forward
        self.modules = list(model.named_modules())  # walked once, since this runs at every step
        parameters = _members(self.modules, lambda module: module._parameters)
        self.state, self.parameters = parameters | _members(self.modules, _buffers), len(parameters)
        self._leaves, self._structure = pytree.tree_flatten((tuple(args), dict(sorted(kwargs.items()))))
        for leaf in self._leaves:
            if not isinstance(leaf, (torch.Tensor, *PLAIN)):
                raise TraceError(
                    f"An argument is a {type(leaf).__name__}, which a plan cannot follow. Pass tensors, "
                    "numbers and strings, in lists, tuples or dicts."
                )
        self.tensors = [
            *self.state.values(),
            *(leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)),
        ]

    @property
    def device(self) -> torch.device:
        return device_of(self.tensors)

    def run(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        """Call the model on stand-ins. Returns its result, and the stand-ins as it left them."""
        state, rest = dict(zip(self.state, tensors, strict=False)), iter(tensors[len(self.state) :])
        leaves = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with torch.nn.utils.stateless._reparametrize_module(self.model, state, tie_weights=True):
            result = self.forward(*args, **kwargs)
        return result, [*state.values(), *tensors[len(state) :]]

    def key(self) -> tuple[Any, ...]:
        """Equal for calls that one plan serves."""
        kind = self.device.type
        return (
            tuple((x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in self.tensors),
            tuple(None if isinstance(leaf, torch.Tensor) else (type(leaf), leaf) for leaf in self._leaves),
            self._structure,
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            tuple(attributes(self.modules).items()),
        )


def _buffers(module: torch.nn.Module) -> dict[str, Any]:
    """A tensor held as a plain attribute is as much state as a registered one."""
    plain = {name: x for name, x in vars(module).items() if type(x) is torch.Tensor and not x.requires_grad}
    return module._buffers | plain


def _members(modules: Modules, members: Callable[[Any], Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """By path, with a tied tensor listed once."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in modules:
        for name, tensor in members(module).items():
            if tensor is not None and id(tensor) not in found:
                found[id(tensor)] = (f"{path}.{name}" if path else name, tensor)
    return dict(found.values())


def attributes(modules: Modules) -> dict[tuple[str, str], Hashable]:
    """The plain attributes of every module, such as its mode or a dropout rate, which a trace freezes."""
    found: dict[tuple[str, str], Hashable] = {}
    for path, module in modules:
        found[path, "hooks"] = (*module._forward_pre_hooks, *module._forward_hooks)
        for name, value in vars(module).items():
            if type(value) in _SCALARS:
                found[path, name] = value
            elif type(value) is torch.Tensor:
                found[path, name] = value.requires_grad and id(value)
    return found


_SCALARS = frozenset({bool, int, float, str})
