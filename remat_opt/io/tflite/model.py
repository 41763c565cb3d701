"""A model's FlatBuffer as objects, and what its tensors and operators are."""

import math
import re
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from remat_opt._support.reading import Unreadable, require_node_count
from remat_opt.errors import GraphError
from remat_opt.io.program import Attributes

IDENTIFIER = b"TFL3"
DAMAGED = "It is not a TensorFlow Lite model, or is cut short or damaged. Convert it again."
_UNNUMBERED_BITS = {"bool": 8, "resource": 32}


def load(data: bytes) -> Any:
    """With any data that lay after the FlatBuffer brought into it."""
    if data.startswith(b"version https://git-lfs"):
        raise GraphError("It is a Git LFS pointer, not the model. Run git lfs pull.")
    if data[4:8] != IDENTIFIER:
        raise GraphError(DAMAGED)
    try:
        root = schema.Model.GetRootAs(data, 0)
        require_node_count(sum(root.Subgraphs(k).OperatorsLength() for k in range(root.SubgraphsLength())))
        model = schema.ModelT.InitFromObj(root)
        for buffer in (x for x in model.buffers if x.offset > 1):
            buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
        for operator in (x for graph in model.subgraphs for x in graph.operators or ()):
            if (offset := operator.largeCustomOptionsOffset) > 1:
                operator.customOptions = np.frombuffer(
                    data, np.uint8, operator.largeCustomOptionsSize, offset
                )
                operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
    except Unreadable:
        raise
    except Exception:  # Python's FlatBuffers has no verifier, and a wrong offset raises anything
        raise GraphError(DAMAGED) from None
    return model


def numbers(vector: Any) -> list[Any]:
    """A vector that the file leaves out is None."""
    return [] if vector is None else list(np.ravel(vector).tolist())


def text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def type_of(tensor: Any) -> str:
    return _names(schema.TensorType).get(tensor.type, f"type {tensor.type}").lower()


def size_of(tensor: Any) -> int:
    """Bytes, with elements of under a byte packed."""
    kind, shape = type_of(tensor), numbers(tensor.shape)
    bits = int(digits[1]) if (digits := re.match(r"[a-z]+(\d+)", kind)) else _UNNUMBERED_BITS.get(kind)
    if bits is None or min(shape, default=0) < 0:
        raise GraphError(
            f"The tensor {text(tensor.name)!r} has no known size: it is {kind} of the shape {shape}. "
            "Convert the numeric part of the model, with fixed shapes."
        )
    return int(math.prod(shape) * bits + 7) // 8


def kind_of(model: Any, operator: Any) -> str:
    """Its name in the schema, or a custom operator's own."""
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    if number not in _names(schema.BuiltinOperator):
        raise GraphError(f"It has the operator {number}, which is newer than ai-edge-litert. Upgrade that.")
    return text(code.customCode) or _names(schema.BuiltinOperator)[number]


def is_custom(model: Any, operator: Any) -> bool:
    return bool(model.operatorCodes[operator.opcodeIndex].customCode)


def attributes_of(operator: Any) -> Attributes:
    """Under the schema's names."""
    options = operator.builtinOptions or operator.builtinOptions2
    given = (vars(options) if options else {}) | {"customOptions": operator.customOptions}
    return {
        re.sub("[A-Z]", r"_\g<0>", name).lower(): (
            text(value) if isinstance(value, bytes) else [x + 0 for x in numbers(value)]  # a flag as 0 or 1
        )
        for name, value in given.items()
        if value is not None
    }


@cache
def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}
