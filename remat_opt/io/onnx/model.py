"""An ONNX model, reduced to what decides its memory and time."""

import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnx

Shape = tuple[int, ...]

_UNNUMBERED_BITS = {"FLOAT": 32, "DOUBLE": 64, "BOOL": 8}


@cache
def bits_of(element: int) -> int | None:
    """The width of an element type, which most names state: INT4, FLOAT8E5M2. A string has none."""
    if element not in onnx.TensorProto.DataType.values():
        return None
    name = onnx.TensorProto.DataType.Name(element)
    return int(digits[0]) if (digits := re.search(r"\d+", name)) else _UNNUMBERED_BITS.get(name)


@dataclass(frozen=True)
class Tensor:
    element: int
    shape: Shape

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        """Bytes, with elements of under a byte packed."""
        return (self.count * (bits_of(self.element) or 0) + 7) // 8

    @property
    def type_name(self) -> str:
        name = onnx.TensorProto.DataType.Name(self.element).lower()
        return str({"float": "float32", "double": "float64"}.get(name, name))

    @property
    def is_float(self) -> bool:
        return not re.match("U?INT|BOOL", onnx.TensorProto.DataType.Name(self.element))


Tensors = dict[str, Tensor]


class Operation:
    """An ONNX node. In `inputs` and `outputs`, an optional one that is left out is an empty name."""

    def __init__(self, proto: Any, opsets: dict[str, int]) -> None:
        self.proto, self.opsets = proto, opsets
        self.kind: str = proto.op_type
        self.inputs: list[str] = list(proto.input)
        self.outputs: list[str] = list(proto.output)
        self.reads = [name for name in self.inputs if name]
        self.results = [name for name in self.outputs if name]

    def schema(self) -> Any:
        return onnx.defs.get_schema(self.kind, self.opsets[self.proto.domain], self.proto.domain)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (onnx.helper.get_attribute_value(x) for x in self.proto.attribute if x.name == name)
        return next(found, default)

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def output(self, position: int) -> str:
        return self.outputs[position] if position < len(self.outputs) else ""

    def __str__(self) -> str:
        return f"{self.proto.name or next(iter(self.results), '')!r} ({self.kind})"


@dataclass(frozen=True, kw_only=True)
class Model:
    operations: list[Operation]
    inputs: dict[str, Any]  # the TypeProto of each that the caller must feed
    outputs: list[str]
    initializers: Tensors
    stored: dict[str, Any]  # the TensorProto of each dense initializer
    opset: int  # of the standard operators
    folder: Path  # where external data lies
    digest: str
