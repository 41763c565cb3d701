"""The arithmetic and the scratch space of TensorFlow's heavy operations on the CPU."""

import math
import re
from typing import Any

_CACHE_BYTES = 30 * 2**20  # what its convolutions assume, on any machine
_INDEX_BYTES = 8

# Each writes over an input of its result's shape and type, if nothing else reads that input.
_IN_PLACE_TYPES = """
    Abs Add AddN AddV2 BiasAdd Cos Elu Erf Erfc Exp LeakyRelu Log LogSoftmax Maximum Minimum Mul Neg Pow
    RealDiv Relu Relu6 Rsqrt SelectV2 Selu Sigmoid Sin Softmax Softplus Softsign Sqrt Square
    SquaredDifference Sub Tanh
"""
IN_PLACE = frozenset(_IN_PLACE_TYPES.split())

# The leading term for a matrix whose longer side is m and shorter side n, in units of m * n * n.
_FACTORINGS = {
    "Cholesky": 1 / 3,
    "Eig": 25,
    "LogMatrixDeterminant": 2 / 3,
    "Lu": 2 / 3,
    "MatrixDeterminant": 2 / 3,
    "MatrixInverse": 2,
    "MatrixSolve": 2 / 3,
    "MatrixSolveLs": 2,
    "MatrixTriangularSolve": 0,
    "Qr": 2,
    "SelfAdjointEigV2": 9,
    "Svd": 12,
}


def flops(operation: Any) -> int:
    """Of an operation that does more than a few for each element. The others are bound by memory."""
    kind = operation.type
    if kind in ("PartitionedCall", "StatefulPartitionedCall"):
        return sum(
            map(flops, operation.graph._get_function(operation.get_attr("f").name).graph.get_operations())
        )
    if kind == "SparseTensorDenseMatMul":
        return 2 * (operation.inputs[1].shape.num_elements() or 0) * (operation.outputs[0].shape[-1] or 0)
    if not _is_sized(operation):
        return 0
    if kind == "Einsum":
        return _einsum_flops(operation)
    if kind in ("MatMul", "SparseMatMul") or kind.startswith("BatchMatMul"):
        transposed = operation.get_attr("adj_x" if "Batch" in kind else "transpose_a")
        inner = operation.inputs[0].shape[-2 if transposed else -1]
        return 2 * operation.outputs[0].shape.num_elements() * inner
    if kind == "Conv" or kind.startswith(("Conv2D", "Conv3D", "DepthwiseConv")):
        kernel, result = _kernel_and_result(operation)
        return 2 * result.shape.num_elements() * math.prod(kernel.shape[: -2 if "Depthwise" in kind else -1])
    if re.fullmatch(r"(Max|Avg)Pool(3D)?", kind):
        return operation.outputs[0].shape.num_elements() * math.prod(operation.get_attr("ksize"))
    if transform := re.fullmatch(r"I?R?FFT(?:(\d)D)?", kind):
        signal = max(operation.inputs[0].shape, operation.outputs[0].shape, key=math.prod)
        length = math.prod(signal[-int(transform[1] or 1) :])
        return round(5 * math.prod(signal) * math.log2(length or 1))
    if kind in _FACTORINGS:
        matrices = operation.inputs[0].shape
        right_sides = operation.inputs[1].shape[-1] if "Solve" in kind else 0
        return round(math.prod(matrices) * (_FACTORINGS[kind] * min(matrices[-2:]) + right_sides))
    return 0


def _is_sized(operation: Any) -> bool:
    """Integers are left out: they may be lists of dimensions, whose length is often not inferred."""
    tensors = [*operation.inputs, *operation.outputs[:1]]
    return all(x.shape.is_fully_defined() for x in tensors if x.dtype.is_floating or x.dtype.is_complex)


def workspace(operation: Any) -> int:
    """Where the need depends on the number of threads, the most that it can be."""
    kind = operation.type
    if not _is_sized(operation):
        return 0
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


def _einsum_flops(einsum: Any) -> int:
    """A product and a sum for each combination of the indices."""
    lengths: dict[str | int, int] = {}
    terms = einsum.get_attr("equation").decode().partition("->")[0].split(",")
    for term, operand in zip(terms, einsum.inputs, strict=True):
        before, _, after = term.partition("...")
        broadcast = range(len(before) + len(after) - operand.shape.rank, 0)  # aligned at their ends
        indices: list[str | int] = [*before, *broadcast, *after]
        for index, length in zip(indices, operand.shape, strict=True):
            lengths[index] = max(length or 0, lengths.get(index, 0))
    return len(terms) * math.prod(lengths.values())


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
