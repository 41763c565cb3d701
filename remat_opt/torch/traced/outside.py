"""The built-in functions through which code reaches what no guard can check."""

import datetime
import io
import os
import time
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from remat_opt.torch.traced.sites import callers, is_foreign, is_standard, module_of, package_of

POINTERS = (
    "a kernel reads a tensor's data pointer, as those of flash-attn and Liger do, and a trace has no data",
    "Register the kernel with torch.library.custom_op",
)
_CLOCK = ("the code reads the clock, which a plan would not repeat", "Pass the time as a tensor")
_FILES = ("the code uses a file, which a plan would not repeat", "Do that outside the model")
RANDOM = (
    "the code draws from Python's or NumPy's generator, or seeds PyTorch's, which a plan would not repeat",
    "Use torch's random functions",
)

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")
_FUNCTIONS: dict[Any, tuple[str, str]] = {
    **{getattr(time, name + unit): _CLOCK for name in _CLOCKS for unit in ("", "_ns")},
    **dict.fromkeys((input, io.open, os.open, os.read, os.write, os.stat, os.listdir), _FILES),
    os.urandom: RANDOM,
}
_METHODS: dict[str, tuple[Any, tuple[str, str]]] = {
    **dict.fromkeys(("read", "readline", "readlines", "write", "writelines"), (io.IOBase, _FILES)),
    **dict.fromkeys(("now", "utcnow", "today"), (datetime.date, _CLOCK)),
    **dict.fromkeys(("manual_seed", "seed"), (torch.Generator, RANDOM)),
    "data_ptr": (torch.Tensor, POINTERS),
}
NAMES = frozenset({*_METHODS, *(function.__name__ for function in _FUNCTIONS)})

_REPORTING = ("logging", "warnings", "_py_warnings", "linecache", "inspect", "traceback", "importlib")
_ON_BEHALF = ("numpy", "torch.random", "torch.serialization")


def objection(function: Any, frame: FrameType) -> tuple[str, str] | None:
    """The problem and its remedy, if the user's code may not make this call from `frame`."""
    found = _FUNCTIONS.get(function)
    if found is None and function.__name__ in _METHODS:
        (kind, found), owner = _METHODS[function.__name__], function.__self__
        if not issubclass(owner if isinstance(owner, type) else type(owner), kind):
            return None
        if found is POINTERS and not is_fake(owner):
            return None
    return found if found is not None and _is_for_the_user(frame) else None


def _is_for_the_user(frame: FrameType) -> bool:
    modules = [module_of(each) for each in callers(frame)]
    if "logging" in modules:  # it calls anyone's handlers and record factories
        return False
    for module in modules:
        if not is_foreign(module):
            return True
        if package_of(module) in _REPORTING or not (is_standard(module) or module.startswith(_ON_BEHALF)):
            return False
    return False
