"""Which of eager's kernels a trace keeps."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from remat_opt.torch.traced.call import Call

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ABOVE_AUTOGRAD = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)


@contextmanager
def traceable_kernels(call: Call) -> Iterator[None]:
    with ExitStack() as stack:
        if any(isinstance(module, torch.nn.RNNBase) for _, module in call.modules):
            # oneDNN's recurrent kernel has a result of unknown size, and cuDNN's reads data pointers.
            stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
            stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
            torch._C._set_mkldnn_enabled(False)
            torch._C._set_cudnn_enabled(False)
        if any(isinstance(x, torch.nn.RNNBase) and x.dropout and x.training for _, x in call.modules):
            stack.enter_context(_undecomposed(_RECURRENT.__contains__))  # the Python versions lose dropout
        if call.device.type != "cpu":  # saved plans for the CPU name the decomposed operations
            stack.enter_context(whole_interpolation())
        yield


def whole_interpolation() -> AbstractContextManager[None]:
    """Tracing would otherwise turn `interpolate` into indexing, which is slower and rounds differently."""
    return _undecomposed(lambda name: "upsample" in name)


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
