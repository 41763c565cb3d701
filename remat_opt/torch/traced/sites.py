"""Where something happened: in which layer of the model, and on which line of the user's code."""

import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch

from remat_opt.errors import TraceError

USE_THE_TAPE = "use the default executor, which runs the model's own code (drop plan= and reorder=)"

# Code that holds none of a model's state, or that tracing itself runs.
_MACHINERY = frozenset({"torch", "remat_opt", "numpy", "sympy", "mpmath", "optree", "typing_extensions"})
_STANDARD_FOLDER = os.path.dirname(os.__file__)
_LAYER_METHODS = ("forward", "_call_impl")


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_standard(module: object) -> bool:
    """By the module's name, unless a file of the user's has taken that name."""
    package = package_of(module)
    if package not in sys.stdlib_module_names:
        return False
    spec = getattr(sys.modules.get(package), "__spec__", None)
    return (
        spec is None or not spec.has_location or spec.origin.startswith((_STANDARD_FOLDER, sys.base_prefix))
    )


def is_foreign(module: object) -> bool:
    """Whether the module of this name is Python's or PyTorch's. A library of models counts as the user's."""
    return package_of(module) in _MACHINERY or is_standard(module)


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


class Site(NamedTuple):
    layer: str  # as in `named_modules`, so empty for the model itself
    line: str

    def __str__(self) -> str:
        return f"{self.layer or 'the model itself'} ({self.line})"

    def refusal(self, problem: str, remedy: str) -> TraceError:
        return TraceError(f"In {self}: {problem}. {remedy}, or {USE_THE_TAPE}.")


def _definition(forward: Any) -> str:
    function = forward.forward if isinstance(forward, torch.nn.Module) else forward
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "its forward"


class Sites:
    """Reads a site from the stack. `entry` stands for what belongs to no line, such as the result."""

    def __init__(self, modules: Iterable[tuple[str, torch.nn.Module]], forward: Any) -> None:
        self._modules = dict(modules)
        self._layers = {id(module): layer for layer, module in self._modules.items()}
        self.entry = Site("", _definition(forward))

    def of_layer(self, layer: str) -> Site:
        return Site(layer, _definition(self._modules[layer])) if layer else self.entry

    def at(self, frame: FrameType | None, line: int | None = None) -> Site:
        return self._read(
            (each, line if line and each is frame else each.f_lineno) for each in callers(frame)
        )

    def of_error(self, error: BaseException) -> Site:
        frames = []
        entry: TracebackType | None = error.__traceback__
        while entry is not None:
            frames.append((entry.tb_frame, entry.tb_lineno))
            entry = entry.tb_next
        return self._read(reversed(frames))

    def _read(self, frames: Iterable[tuple[FrameType, int]]) -> Site:
        """From the innermost frame outwards. A model of PyTorch's layers alone has only their lines."""
        layer = line = fallback = None
        for frame, number in frames:
            code, module = frame.f_code, module_of(frame)
            if module == "remat_opt.torch.traced.step":  # beyond it is the training loop
                break
            if line is None and not is_foreign(module):
                line = f"{code.co_filename}:{number}"
            if layer is None and code.co_name in _LAYER_METHODS and code.co_argcount:
                layer = self._layers.get(id(frame.f_locals.get(code.co_varnames[0])))
                fallback = fallback or f"{code.co_filename}:{number}"
            if layer is not None and line is not None:
                break
        return Site(layer or "", line or fallback or self.entry.line)
