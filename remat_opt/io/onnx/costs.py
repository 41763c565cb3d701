"""An operation's time and scratch memory, from its shapes."""

import math
import re
from collections.abc import Sequence

from remat_opt.core.graph.roofline import estimate_seconds
from remat_opt.io.onnx.model import Operation, Tensor, Tensors
from remat_opt.io.onnx.operators import RECURRENT_GATES

_PICKERS = {"Gather", "GatherElements", "GatherND", "Slice"}  # they touch only what they return


def seconds(
    operation: Operation, tensors: Tensors, reads: Sequence[str] = (), results: Sequence[str] = ()
) -> float:
    """`reads` and `results` are the tensors that it truly touches, where those are not its own."""
    made = sum(tensors[name].size for name in results or operation.results)
    read = made if operation.kind in _PICKERS else sum(tensors[x].size for x in reads or operation.reads)
    return estimate_seconds(flops(operation, tensors), read + made)


def flops(operation: Operation, tensors: Tensors) -> int:
    """A multiply-add counts as two. An operator with no rule takes one for each element."""
    kind, made = operation.kind, tensors[operation.results[0]]
    read = [tensors[name] for name in operation.reads]
    if kind in ("Conv", "ConvInteger", "DeformConv", "QLinearConv"):
        return 2 * made.count * math.prod(read[3 if kind == "QLinearConv" else 1].shape[1:])
    if kind == "ConvTranspose":
        return 2 * read[0].count * math.prod(read[1].shape[1:])
    if "Gemm" in kind or "MatMul" in kind:
        return 2 * made.count * read[0].shape[0 if operation.attribute("transA") else -1]
    if kind in RECURRENT_GATES:
        return 2 * math.prod(read[0].shape[:2]) * (read[1].count + read[2].count)
    if kind == "Attention":
        return 2 * (read[0].count + made.count) * _key_length(operation, tensors)
    if kind == "Einsum":
        return 2 * _einsum_terms(operation, tensors)
    if window := operation.attribute("kernel_shape"):
        return made.count * math.prod(window)
    return max(tensor.count for tensor in ([made] if kind in _PICKERS else [made, *read]))


def workspace(operation: Operation, tensors: Tensors) -> int:
    """Bytes of what a fused operator makes inside itself: attention scores, gates, a quantised input."""
    if operation.kind == "Attention":
        query = tensors[operation.inputs[0]]
        heads = operation.attribute("q_num_heads", 1) if len(query.shape) == 3 else 1
        scores = (*query.shape[:-1], heads, _key_length(operation, tensors))
        return Tensor(query.element, scores).size
    if operation.kind == "DynamicQuantizeMatMul":
        return tensors[operation.inputs[0]].count
    if operation.kind in RECURRENT_GATES:
        steps, weights = (tensors[name] for name in operation.inputs[:2])
        return Tensor(steps.element, (*steps.shape[:2], *weights.shape[:2])).size
    return 0


def _key_length(operation: Operation, tensors: Tensors) -> int:
    return sum(tensors[name].shape[-2] for name in (operation.input(1), operation.input(4)) if name)


def _einsum_terms(operation: Operation, tensors: Tensors) -> int:
    sizes: dict[str, int] = {}
    terms = re.sub(r"\s|->.*", "", operation.attribute("equation").decode()).split(",")
    for term, name in zip(terms, operation.reads, strict=False):
        shape = tensors[name].shape
        head, _, tail = term.partition("...")
        stop = len(shape) - len(tail)
        named = zip(head + tail, shape[: len(head)] + shape[stop:], strict=False)
        for letter, size in (*named, ("...", math.prod(shape[len(head) : stop]))):
            sizes[letter] = max(size, sizes.get(letter, 0))
    return math.prod(sizes.values())
