"""Breaking a call into the dispatcher's operators, by running it on tensors that have no values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from remat_opt.torch.private.modes import DispatchMode, Modes
from remat_opt.torch.private.tensors import trees
from remat_opt.torch.private.tracing import FakeTensorMode
from remat_opt.torch.tensors import flat

_CONSTANTS = {int, float, bool, str, type(None), type(Ellipsis), torch.Size}
_CONSTANTS |= {torch.dtype, torch.device, torch.memory_format, torch.layout}
_PURE_MODULES = (None, "torch", "torch.functional", "torch.nn.functional", "torch._tensor")


@dataclass(eq=False)
class Fake:
    """A tensor in a trace."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    storage: int


class Trace(NamedTuple):
    arguments: list[Fake]
    operators: list[tuple[Any, Sequence[Any], dict[str, Any], list[Fake]]]  # with arguments and results
    results: list[Fake]
    structure: Any  # of the results


class _Tracer(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Any] = []
        self._fakes: dict[int, tuple[Fake, torch.Tensor]] = {}

    def add(self, tensor: torch.Tensor) -> Fake:
        fake = Fake(tuple(tensor.shape), tensor.dtype, id(tensor.untyped_storage()))
        return self._fakes.setdefault(id(tensor), (fake, tensor))[0]

    def known(self, x: Any) -> Any:
        return self._fakes[id(x)][0] if isinstance(x, torch.Tensor) else x

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace != "prim":
            given = map_aggregate((args, kwargs or {}), self.known)
            self.operators.append((func, *given, [*map(self.add, flat(result))]))
        return result


def trace_of(func: Any, leaves: Sequence[Any], structure: Any, device: torch.device) -> Any:
    """`leaves` are its arguments, with a shape and a dtype for each tensor. None if it cannot be traced."""
    module = getattr(func, "__module__", None)
    if not (module in _PURE_MODULES or str(module).startswith("torch._C")):
        return None
    # A slice has no hash, and 1 equals 1.0.
    key: Any = tuple(
        [(slice, (x.start, x.stop, x.step)) if type(x) is slice else (type(x), x) for x in leaves]
    )
    kinds = {y for kind, x in key if kind is not tuple for y in (map(type, x) if kind is slice else [kind])}
    return _trace(func, key, structure, device, autocast_of(device)) if kinds <= _CONSTANTS else None


@lru_cache(maxsize=4096)
def _trace(func: Any, key: Any, structure: Any, device: torch.device, _autocast: Any) -> Trace | None:
    """Every tensor is taken to be dense. Other strides would only add copies."""

    def argument(kind: type, x: Any) -> Any:
        if kind is tuple:
            return torch.empty(x[0], dtype=x[1], device=x[2])
        return slice(*x) if kind is slice else x

    tracer = _Tracer()
    try:
        with Modes().in_force(), torch.inference_mode(False), torch.no_grad(), FakeTensorMode():
            leaves = [argument(*x) for x in key]
            arguments = [tracer.add(x) for x in leaves if isinstance(x, torch.Tensor)]
            args, kwargs = trees.tree_unflatten(leaves, structure)
            with tracer:
                results, nesting = trees.tree_flatten(func(*args, **kwargs))
    except Exception:  # it needs values, or its arguments are wrong, which eager will then say
        return None
    if not (results and all(isinstance(x, torch.Tensor) for x in results)):
        return None
    return Trace(arguments, tracer.operators, [*map(tracer.add, results)], nesting)


def autocast_of(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None
