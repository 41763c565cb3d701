"""The arithmetic and the scratch space of TensorFlow's heavy operations on the CPU."""

import math
from typing import Any

_CACHE_BYTES = 30 * 2**20  # what its convolutions assume, on any machine
_INDEX_BYTES = 8


def flops(operation: Any) -> int:
    kind = operation.type
    if "MatMul" in kind and "Sparse" not in kind:
        transposed = operation.get_attr("transpose_a" if kind == "MatMul" else "adj_x")
        inner = operation.inputs[0].shape[-2 if transposed else -1]
        return 2 * operation.outputs[0].shape.num_elements() * inner
    if kind.startswith(("Conv2D", "Conv3D", "DepthwiseConv")):
        kernel, result = _kernel_and_result(operation)
        return 2 * result.shape.num_elements() * math.prod(kernel.shape[: -2 if "Depthwise" in kind else -1])
    return 0


def workspace(operation: Any) -> int:
    """Where the need depends on the number of threads, the most that it can be."""
    kind = operation.type
    if kind.startswith(("Conv2DBackprop", "Conv3DBackprop")):
        return _patch_bytes(operation)
    if kind.startswith("DepthwiseConv"):  # a padded kernel and window; the kernel's gradient, one an image
        kernel, result = _kernel_and_result(operation)
        copies = 2 + (result.shape[0] if "Filter" in kind else 0)
        return copies * kernel.shape.num_elements() * kernel.dtype.size
    if kind == "MaxPoolGrad":  # it pools again, to find where each maximum was
        pooled = operation.inputs[1]
        return pooled.shape.num_elements() * (pooled.dtype.size + _INDEX_BYTES)
    return 0


def _kernel_and_result(convolution: Any) -> tuple[Any, Any]:
    """Tensors with the shapes of the forward convolution's kernel and result."""
    kernel = convolution.outputs[0] if "BackpropFilter" in convolution.type else convolution.inputs[1]
    return kernel, convolution.inputs[2] if "Backprop" in convolution.type else convolution.outputs[0]


def _patch_bytes(gradient: Any) -> int:
    """Images are unfolded into patches, enough to fill the cache: in two dimensions, even past the batch."""
    kernel, result = _kernel_and_result(gradient)
    *window, channels = kernel.shape
    patch, positions = math.prod(window), math.prod(result.shape[1:]) // channels
    per_image = (positions * patch + positions * channels + patch * channels) * kernel.dtype.size
    images = math.ceil(_CACHE_BYTES / per_image)
    if gradient.type.startswith("Conv3D"):
        images = min(images, result.shape[0])
    return images * positions * patch * kernel.dtype.size
