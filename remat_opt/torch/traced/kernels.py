"""Which of eager's kernels a trace keeps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from remat_opt.torch.traced.call import Call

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
        if call.device.type != "cpu":  # saved plans for the CPU name the decomposed operations
            stack.enter_context(whole_interpolation())
        yield


@contextmanager
def whole_interpolation() -> Iterator[None]:
    """Tracing would otherwise turn `interpolate` into indexing, which is slower and rounds differently."""
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    parts = (name.removeprefix("aten::").partition(".") for name in names if "upsample" in name)
    operations = [
        getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts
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
