"""What an operator does, read once from its schema, which has no public accessor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

OPERATOR_TYPES = (OpOverload, OpOverloadPacket)
# What `to` and `log_softmax` come to.
CAST, LOG_SOFTMAX = torch.ops.aten._to_copy.default, torch.ops.aten._log_softmax.default

# They return views, and their schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
# They update the running statistics, and some of their schemas do not say so.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit")
_STATISTICS = ("running_mean", "running_var")
# They change state that their schemas do not show, such as that of cuDNN's dropout.
_STATEFUL = ("_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state", "batch_norm_update_stats")
_STATEFUL_PREFIX = "batch_norm_gather_stats"
_COMMUNICATION = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem", "fsdp")
# Threads race to sum or to write in them. The lists are from the page of `use_deterministic_algorithms`.
_RACING_ANYWHERE = {"index_put", "_index_put_impl", "_unsafe_index_put", "put"}
_RACING_ANYWHERE |= {"max_unpool2d", "max_unpool3d"}
_RACING_ON_ACCELERATORS = {"index_add", "index_copy", "index_reduce", "scatter_add", "scatter_reduce"}
_RACING_ON_ACCELERATORS |= {"scatter", "bincount", "histc", "kthvalue", "median", "nll_loss2d_forward"}


def schema_of(func: Any) -> Any:
    """None for an operator that takes functions."""
    return getattr(func, "_schema", None)


class Operator:
    """One overload, as the dispatcher has it."""

    def __init__(self, func: Any) -> None:
        self.func, schema = func, schema_of(func)
        namespace, _, name = str(schema.name if schema else f"::{func.__name__}").partition("::")
        self.name: str = name
        self._arguments = [x.name for x in schema.arguments] if schema else []
        tags = getattr(func, "tags", ())
        self.has_schema = schema is not None
        self.is_ours = namespace == "remat_opt"
        self.is_custom = namespace not in ("aten", "prims")
        self.is_undeclared_view = name in _UNDECLARED_VIEWS
        self.changes_layout = torch.Tag.inplace_view in tags
        self.touches_no_values = (
            namespace in ("profiler", "prim")
            or (self.changes_layout and not name.startswith("resize"))
            or self.is_undeclared_view
            or (not self.is_custom and (func.is_view or name.startswith(("sym_", "is_"))))
        )
        self.communicates = namespace in _COMMUNICATION
        self.is_pointwise = torch.Tag.pointwise in tags or name in ("_to_copy", "cat", "mean", "sum")
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in tags
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.only_allocates = "empty" in name

        def keys(chosen: Any) -> frozenset[int | str]:
            arguments = enumerate(schema.arguments) if schema else ()
            return frozenset(key for i, x in arguments if chosen(x) for key in (i, x.name))

        is_stateful = name in _STATEFUL or name.startswith(_STATEFUL_PREFIX)
        self._statistics = keys(lambda x: name in _BATCH_NORMS and x.name in _STATISTICS)
        declared = keys(lambda x: x.alias_info is not None and x.alias_info.is_write)
        if self.communicates or (self.is_custom and name.endswith("_") and not declared):
            declared = keys(lambda x: True)
        elif is_stateful:
            declared |= keys(lambda x: x.name in _STATISTICS)
        self._written = declared - self._statistics
        # Even a trial run of it would change what the program computes.
        self.has_hidden_effects = schema is None or self.communicates or is_stateful

    def out_of_place(self) -> Any:
        """For one that writes its first argument and no other: the one that returns the value, or None."""
        packet = getattr(torch.ops.aten, self.name.removesuffix("_"), None)
        is_simple = self.name.endswith("_") and self._written == {0, "self"} and not self.changes_layout
        return getattr(packet, self.func._overloadname, None) if is_simple else None

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        is_training = self._statistics and self._argument("training", args, kwargs)
        keys = self._written | self._statistics if is_training else self._written
        return [x for key, x in (*enumerate(args), *kwargs.items()) if key in keys] if keys else []

    def draws(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Attention kernels are tagged as random even without dropout."""
        is_idle = "attention" in self.name and not self._argument("dropout_p", args, kwargs)
        return self.is_random and not is_idle

    def races(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, on_accelerator: bool) -> bool:
        """Whether two runs may give other bits."""
        name = self.name.removesuffix("_")
        if name in _RACING_ANYWHERE or not on_accelerator:
            return name in _RACING_ANYWHERE
        if name == "convolution":  # a transposed one runs the kernels of a backward pass
            return bool(self._argument("transposed", args, kwargs)) and not torch.backends.cudnn.deterministic
        if name == "cumsum":
            return bool(args[0].is_floating_point() or args[0].is_complex())
        is_fill = name == "scatter" and "src" not in self._arguments
        is_gradient = "backward" in name and not self.is_pointwise
        return is_gradient or (name in _RACING_ON_ACCELERATORS and not is_fill)

    def _argument(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return dict(zip(self._arguments, args, strict=False)).get(name, kwargs.get(name))


_KNOWN: dict[int, Operator] = {}  # by id, since hashing an operator runs Python code


def operator_of(func: Any) -> Operator:
    return _KNOWN.get(id(func)) or _KNOWN.setdefault(id(func), Operator(func))
