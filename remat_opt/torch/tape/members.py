"""The modules and tensors that a step starts from, and which module is running."""

import os
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from remat_opt.torch.devices import block_bytes
from remat_opt.torch.tensors import is_plain

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_TORCH = os.path.dirname(torch.__file__)
# DDP's and FSDP's own work between the model's operations is not the model's, and is never recorded.
_DATA_PARALLEL = (os.path.join(_TORCH, "distributed", "fsdp"), os.path.join(_TORCH, "nn", "parallel"))
_SHARDED_CLASSES = {"FSDPModule", "FullyShardedDataParallel"}


class Layer(NamedTuple):
    path: str
    unit: str | None  # the path of the FSDP unit whose weights are gathered while it runs


class Members:
    """A wrapped function's modules are added as it calls them."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self.layers: dict[int, Layer] = {}
        self.parameters: dict[int, torch.Tensor] = {}
        self.buffers: dict[int, torch.Tensor] = {}
        self.roots: list[torch.nn.Module] = []
        self.is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._outside = Layer("", None)
        if model is not None:
            self.add(model, "")
            self._outside = self.layers[id(model)]

    def add(self, root: torch.nn.Module, path: str | None = None) -> None:
        if path is None:
            namesakes = sum(type(other) is type(root) for other in self.roots)
            path = type(root).__name__ + (f"_{namesakes + 1}" if namesakes else "")
        self.roots.append(root)
        pending: list[tuple[Any, str, str | None]] = [(root, path, None)]
        while pending:
            module, path, unit = pending.pop()
            if module is None or id(module) in self.layers:
                continue
            if self.is_distributed and any(x.__name__ in _SHARDED_CLASSES for x in type(module).__mro__):
                unit = path
            self.layers[id(module)] = Layer(path, unit)
            for found, own in ((self.parameters, module._parameters), (self.buffers, module._buffers)):
                for _, tensor in own.items():
                    if tensor is not None:
                        found[id(tensor)] = tensor
            prefix = f"{path}." if path else ""
            pending += reversed([(child, prefix + name, unit) for name, child in module._modules.items()])

    def running(self, frame: FrameType | None, top: int) -> Layer | None:
        """The innermost running module, below the frame with the id `top`. None in DDP's or FSDP's code."""
        while frame is not None and id(frame) != top:
            if frame.f_code is _MODULE_CALL:
                return self.layers.get(id(frame.f_locals["self"])) or self._discover(frame, top)
            if self.is_distributed and frame.f_code.co_filename.startswith(_DATA_PARALLEL):
                return None
            frame = frame.f_back
        return self._outside

    def _discover(self, frame: FrameType | None, top: int) -> Layer:
        unknown = []
        while frame is not None and id(frame) != top:
            if frame.f_code is _MODULE_CALL:
                module = frame.f_locals["self"]
                if id(module) in self.layers:  # the others are its temporaries, such as a loss
                    return self.layers[id(module)]
                unknown.append(module)
            frame = frame.f_back
        if self._outside is self.layers.get(id(self.roots[0]) if self.roots else 0):
            return self._outside
        self.add(unknown[-1])
        return self.layers.get(id(unknown[0])) or self.layers[id(unknown[-1])]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Of a distributed tensor."""
    return getattr(tensor, "_local_tensor", tensor)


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
    return int(tensor._nnz() * (tensor.element_size() + 8 * tensor.dim()))


def leaves_of(value: Any) -> Sequence[Any]:
    """What tuples, lists, mappings and dataclasses hold."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(type(value), "__dataclass_fields__"):
        value = [getattr(value, name, None) for name in value.__dataclass_fields__]
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in leaves_of(item)]
    return (value,)
