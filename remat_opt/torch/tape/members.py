"""The modules and tensors that a step starts from, and which module is running."""

import os
import weakref
from collections.abc import Callable
from itertools import chain
from operator import is_
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from remat_opt.torch.private.modules import MODULE_CALLS, tables_of
from remat_opt.torch.private.parallel import is_data_parallel

_TORCH = os.path.dirname(torch.__file__)
# DDP's and FSDP's own work between the model's operations is not the model's, and is never recorded.
_DATA_PARALLEL = (os.path.join(_TORCH, "distributed", "fsdp"), os.path.join(_TORCH, "nn", "parallel"))
_SHARDED_CLASSES = {"FSDPModule", "FullyShardedDataParallel"}


class Layer(NamedTuple):
    path: str
    unit: str | None  # the path of the FSDP unit whose weights are gathered while it runs


class Members:
    """A wrapped function's modules are added as it calls them."""

    def __init__(self, model: torch.nn.Module | None, on_loss: Callable[[Any], None]) -> None:
        """`on_loss` is called when one of them is deleted, whose weights this object would keep alive."""
        self._on_loss = on_loss
        self.layers: dict[int, Layer] = {}
        self.parameters: dict[int, torch.Tensor] = {}
        self.buffers: dict[int, torch.Tensor] = {}
        self._roots: list[weakref.ref[torch.nn.Module]] = []
        self.is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.has_script = False
        self.has_lazy = False  # a module that gets its weights in its first call
        self._outside = Layer("", None)
        self._views: list[Any] = []  # of each module's children, parameters and buffers
        self._seen: list[Any] = []  # what those held
        self.model: Callable[[], Any] = type(None) if model is None else weakref.ref(model)
        if model is not None:
            self.add(model, "")
            self._outside = self.layers[id(model)]

    @property
    def roots(self) -> list[torch.nn.Module]:
        return [root for each in self._roots if (root := each()) is not None]

    @property
    def is_parallel(self) -> bool:
        return self.is_distributed and is_data_parallel(self.roots, self.parameters.values())

    def add(self, root: torch.nn.Module, path: str | None = None) -> None:
        if path is None:
            namesakes = sum(type(other) is type(root) for other in self.roots)
            path = type(root).__name__ + (f"_{namesakes + 1}" if namesakes else "")
        self._roots.append(weakref.ref(root, self._on_loss))
        pending: list[tuple[Any, str, str | None]] = [(root, path, None)]
        while pending:
            module, path, unit = pending.pop()
            if module is None or id(module) in self.layers:
                continue
            if self.is_distributed and any(x.__name__ in _SHARDED_CLASSES for x in type(module).__mro__):
                unit = path
            self.layers[id(module)] = Layer(path, unit)
            self.has_script |= isinstance(module, torch.jit.ScriptModule)
            self.has_lazy |= isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
            children, parameters, buffers = tables = tables_of(module)
            if not self.has_script:
                self._views += (views := [table.values() for table in tables])
                self._seen += chain.from_iterable(views)
            for found, own in ((self.parameters, parameters), (self.buffers, buffers)):
                for _, tensor in own.items():
                    if tensor is not None:
                        found[id(tensor)] = tensor
            prefix = f"{path}." if path else ""
            pending += reversed([(child, prefix + name, unit) for name, child in children.items()])

    def is_unchanged(self) -> bool:
        now = [*chain.from_iterable(self._views)]
        return not self.has_script and len(now) == len(self._seen) and all(map(is_, now, self._seen))

    def running(self, frame: FrameType | None, top: int) -> Layer | None:
        """The innermost running module, below the frame with the id `top`. None in DDP's or FSDP's code."""
        while frame is not None and id(frame) != top:
            if frame.f_code in MODULE_CALLS:
                return self.layers.get(id(frame.f_locals["self"])) or self._discover(frame, top)
            if self.is_distributed and frame.f_code.co_filename.startswith(_DATA_PARALLEL):
                return None
            frame = frame.f_back
        return self._outside

    def _discover(self, frame: FrameType | None, top: int) -> Layer:
        unknown = []
        while frame is not None and id(frame) != top:
            if frame.f_code in MODULE_CALLS:
                module = frame.f_locals["self"]
                if id(module) in self.layers:  # the others are its temporaries, such as a loss
                    return self.layers[id(module)]
                unknown.append(module)
            frame = frame.f_back
        if self.model() is not None:
            return self._outside
        self.add(unknown[-1])
        return self.layers.get(id(unknown[0])) or self.layers[id(unknown[-1])]
