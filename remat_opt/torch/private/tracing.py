"""Fake tensors, functionalisation and symbolic sizes, on which any trace of a backward pass rests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

__all__ = ["FakeTensor", "FakeTensorMode", "is_fake"]

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ABOVE_AUTOGRAD = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)


def pure_graph(
    function: Callable[..., Any], fakes: Sequence[Any], decompositions: Mapping[Any, Any]
) -> fx.GraphModule:
    """Of operators that change nothing in place."""
    with enable_python_dispatcher():
        return make_fx(dispatch_functionalize(function, FunctionalTensorMode()), decompositions)(*fakes)


def new_symbol(environment: ShapeEnv, name: str, length: int) -> torch.SymInt:
    from torch._dynamo.source import ConstantSource

    symbol = environment.create_symbol(length, ConstantSource(name), DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=length)


def formula_of(size: torch.SymInt) -> Any:
    """The public one has had any symbol replaced that tracing found equal to another."""
    return size.node._expr


def evaluated(formula: Any, values: Mapping[Any, Any]) -> Any:
    """Unlike SymPy's own substitution, it takes symbolic integers as values too."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, values, formula)


@contextmanager
def traceable_kernels(*, is_recurrent: bool, has_dropout: bool, interpolates_whole: bool) -> Iterator[None]:
    """Choose which of eager's kernels a trace keeps."""
    with ExitStack() as stack:
        if is_recurrent:  # oneDNN's kernel has a result of unknown size, and cuDNN's reads data pointers
            stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
            stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
            torch._C._set_mkldnn_enabled(False)
            torch._C._set_cudnn_enabled(False)
        if has_dropout:  # which the tracer's Python versions of the recurrent layers lose
            stack.enter_context(_undecomposed(RECURRENT.__contains__))
        if interpolates_whole:  # or it turns into indexing, which is slower and rounds differently
            stack.enter_context(_undecomposed(lambda name: "upsample" in name))
        yield


@contextmanager
def _undecomposed(is_chosen: Callable[[str], bool]) -> Iterator[None]:
    """Leave some operations to eager's own code, and not to the tracer's Python versions."""
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    parts = (name.removeprefix("aten::").partition(".") for name in names)
    operations = [
        getattr(getattr(torch.ops.aten, name), overload or "default")
        for name, _, overload in parts
        if is_chosen(name)
    ]
    saved = [(operation, dict(operation.py_kernels)) for operation in operations]
    try:
        for operation in operations:
            for key in _ABOVE_AUTOGRAD:
                operation.py_kernels.pop(key, None)
            operation._dispatch_cache.clear()
        yield
    finally:
        for operation, kernels in saved:
            operation.py_kernels.update(kernels)
            operation._dispatch_cache.clear()
