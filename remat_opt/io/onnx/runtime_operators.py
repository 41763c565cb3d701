"""onnxruntime's quantised operators, which `onnx` does not define.

Each has the result's shape of a standard operator on its data inputs. The positions of those are from
onnxruntime's ContribOperators.md.
"""

from typing import NamedTuple

import onnx
from onnx import TensorProto, helper, shape_inference

from remat_opt.io.onnx.model import Operation, Tensor, Tensors

_DOMAIN = "com.microsoft"
_OPSET = 13  # of the standard operators


class _Rule(NamedTuple):
    standard: str
    data: slice | tuple[int, ...] = (0,)
    typed_like: int = 0  # this input, and if it is left out, `otherwise`
    otherwise: int = TensorProto.FLOAT


_ELEMENTWISE = _Rule("Identity")
_RULES = {
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), _ELEMENTWISE),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), _Rule("Add", (0, 3))),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _Rule("MatMul", (0, 1), 2)),
    "DequantizeLinear": _Rule("Identity", typed_like=1),
    "MatMulNBits": _ELEMENTWISE,  # but for its last axis
    "QGemm": _Rule("Gemm", (0, 3), 8),
    "QLinearAveragePool": _Rule("AveragePool"),
    "QLinearConcat": _Rule("Concat", slice(2, None, 3), 2),
    "QLinearConv": _Rule("Conv", (0, 3), 7),
    "QLinearGlobalAveragePool": _Rule("GlobalAveragePool"),
    "QLinearReduceMean": _Rule("ReduceMean"),
    "QLinearWhere": _Rule("Sum", (0, 1, 4), 1),  # they broadcast alike
    "QuantizeLinear": _Rule("Identity", typed_like=2, otherwise=TensorProto.UINT8),
}


def is_runtime_operator(operation: Operation) -> bool:
    return operation.proto.domain == _DOMAIN and operation.kind in _RULES


def result_of(operation: Operation, tensors: Tensors) -> Tensor:
    rule, is_last = _RULES[operation.kind], operation.attribute("channels_last")
    names = operation.inputs[rule.data] if isinstance(rule.data, slice) else map(operation.input, rule.data)
    shapes = [tensors[name].shape for name in names]
    if is_last:
        shapes[0] = (shapes[0][0], shapes[0][-1], *shapes[0][1:-1])
    schema = onnx.defs.get_schema(rule.standard, _OPSET)
    types = {str(k): helper.make_tensor_type_proto(TensorProto.FLOAT, x) for k, x in enumerate(shapes)}
    node = helper.make_node(rule.standard, list(types), ["result"])
    node.attribute.extend(x for x in operation.proto.attribute if x.name in schema.attributes)
    result = shape_inference.infer_node_outputs(schema, node, types)["result"].tensor_type
    if not result.HasField("shape"):
        raise ValueError("its result's shape cannot be inferred")
    shape = tuple(x.dim_value for x in result.shape.dim)
    if is_last:
        shape = (shape[0], *shape[2:], shape[1])
    if operation.kind == "MatMulNBits":
        shape = (*shape[:-1], int(operation.attribute("N")))
    like = operation.input(rule.typed_like)
    return Tensor(tensors[like].element if like else rule.otherwise, shape)
