"""The scratch buffers that TFLite Micro's reference kernels ask for.

An offline plan cannot place them. The interpreter puts each in the lowest gap that fits, so we leave one.
"""

import math
from collections.abc import Iterator
from typing import Any

from remat_opt._support.units import padded
from remat_opt.io.program import MICRO_ALIGNMENT
from remat_opt.io.tflite.model import numbers, size_of, type_of

_REDUCTIONS = {"MEAN", "REDUCE_ALL", "REDUCE_MAX", "REDUCE_MIN", "SUM"}
_SUM_BYTES = {"int8": 4, "int16": 8}  # of an accumulator, by the type of the input
_INT, _POINTER = 4, 8  # the latter as on a host, where it is widest


def scratch_bytes(kind: str, inputs: list[Any], outputs: list[Any]) -> int:
    """The arguments are the schema's tensors, with None for an input that is left out."""
    return sum(padded(size, MICRO_ALIGNMENT) for size in _buffers(kind, inputs, outputs))


def _buffers(kind: str, inputs: list[Any], outputs: list[Any]) -> Iterator[int]:
    if kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") and type_of(inputs[1]) == "int4":
        yield _count(inputs[1])  # the weights, unpacked
    elif kind == "TRANSPOSE_CONV":
        yield _count(outputs[0]) * _SUM_BYTES.get(type_of(inputs[2]), 0)
        yield from (8 * _count(bias) for bias in inputs[3:] if bias and type_of(bias) == "int16")
    elif kind in _REDUCTIONS:
        yield from (_INT * len(numbers(inputs[0].shape)), _INT * _count(inputs[1]))
        if kind in ("MEAN", "SUM") and type_of(inputs[0]) in _SUM_BYTES:
            yield _INT * _count(outputs[0])
    elif kind == "MIRROR_PAD":
        yield from [_INT * len(numbers(inputs[0].shape))] * 2
    elif kind == "ADD_N":
        yield _POINTER * len(inputs)
    elif kind == "SVDF":
        yield 4 * int(inputs[0].shape[0]) * int(inputs[1].shape[0])
        if type_of(inputs[0]) in _SUM_BYTES:
            yield 4 * _count(outputs[0])
    elif kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        yield from [size_of(inputs[19])] * 4  # each like the cell's state


def _count(tensor: Any) -> int:
    return int(math.prod(numbers(tensor.shape)))
