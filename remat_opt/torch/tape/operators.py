"""What the tape needs to know of an operator, read once from its schema."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode

from remat_opt.torch.generators import Seeds
from remat_opt.torch.tensors import is_plain

Function = TypeVar("Function", bound=Callable[..., Any])

# They return views, and their schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
# They update the running statistics, and some of their schemas do not say so.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit")
_STATISTICS = ("running_mean", "running_var")
_UNSAFE_TO_RERUN = (
    "_cudnn_rnn",  # its dropout state is an input that it changes
    "miopen_rnn",
    "_cudnn_init_dropout_state",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
)
_COMMUNICATION = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem", "fsdp")


class Operator:
    """`written` and `statistics` hold the positions, and names, of the arguments that it changes."""

    def __init__(self, func: Any) -> None:
        self.func, self.call = func, getattr(func, "_op", func)
        schema = getattr(func, "_schema", None)
        namespace, _, name = str(schema.name if schema else f"::{func.__name__}").partition("::")
        self.name: str = name
        arguments = list(enumerate(schema.arguments)) if schema else []
        tags = getattr(func, "tags", ())
        self.is_custom = namespace not in ("aten", "prims")
        self.is_undeclared_view = self.name in _UNDECLARED_VIEWS
        changes_layout = torch.Tag.inplace_view in tags and not self.name.startswith("resize")
        self.touches_no_values = (
            namespace in ("profiler", "prim")
            or changes_layout
            or self.is_undeclared_view
            or (not self.is_custom and (func.is_view or self.name.startswith(("sym_", "is_"))))
        )
        self.communicates = namespace in _COMMUNICATION
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.ignores_inputs = self.name in ("empty_like", "new_empty", "new_empty_strided")

        def keys(chosen: Any) -> frozenset[int | str]:
            return frozenset(key for i, x in arguments if chosen(x) for key in (i, x.name))

        is_batch_norm = self.name in _BATCH_NORMS
        self.statistics = keys(lambda x: is_batch_norm and x.name in _STATISTICS)
        self.training_at = next((i for i, x in arguments if self.statistics and x.name == "training"), None)
        declared = keys(lambda x: x.alias_info is not None and x.alias_info.is_write)
        if self.communicates or (self.is_custom and self.name.endswith("_") and not declared):
            declared = keys(lambda x: True)
        elif self.name in _UNSAFE_TO_RERUN:
            declared |= keys(lambda x: x.name in _STATISTICS)
        self.written = declared - self.statistics
        self.may_rerun = (
            schema is not None
            and not self.communicates
            and self.name not in _UNSAFE_TO_RERUN
            and not (self.is_custom and self.written)
        )

    def defers_to(self, types: Any) -> bool:
        """A tensor subclass comes back with operations on its parts."""
        return hasattr(self.func, "_schema") and any(kind is not torch.Tensor for kind in types)

    def seeds(self, args: Any, kwargs: Mapping[str, Any]) -> Seeds:
        """A custom operator may draw from any generator without saying so."""
        generator = kwargs.get("generator") or next((x for x in args if type(x) is torch.Generator), None)
        devices = (x.device for x in args if isinstance(x, torch.Tensor))
        device = kwargs.get("device") or next(devices, torch.device("cpu"))
        return Seeds(device, generator, everything=self.is_custom)


KNOWN: dict[int, Operator] = {}  # by id, since hashing an operator runs Python code


def operator_of(func: Any) -> Operator:
    return KNOWN.get(id(func)) or KNOWN.setdefault(id(func), Operator(func))


def chosen(keys: frozenset[int | str], args: Any, kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The dense tensors among the arguments at these positions, or of these names."""
    found = flat_results([x for key, x in (*enumerate(args), *kwargs.items()) if key in keys])
    return [x for x in found if isinstance(x, torch.Tensor) and is_plain(x)]


def flat_results(returned: Any) -> Sequence[Any]:
    if not isinstance(returned, tuple | list):
        return (returned,)
    return [leaf for item in returned for leaf in flat_results(item)]


class Mode(TorchDispatchMode):
    """A dispatch mode that leaves compiled code, and operators that take functions, to run as they would."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would wrap every call; see `unseen_by_dynamo`


def unseen_by_dynamo(function: Function) -> Function:
    """For code that PyTorch calls back, perhaps from a compiled part of the model. It adds no wrapper."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
