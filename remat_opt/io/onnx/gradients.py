"""What each operator's gradient reads of the forward pass, following PyTorch's formulas."""

import math
from collections.abc import Collection

from remat_opt.io.onnx import costs
from remat_opt.io.onnx.model import Operation, Tensor, Tensors
from remat_opt.io.onnx.operators import RANDOM, RECURRENT_GATES, SHAPE_READERS, VIEWS


def _kinds(names: str) -> set[str]:
    return set(names.split())


# Each gradient also reads its operator's integer and boolean inputs, such as indices and conditions.
_READ_NOTHING = VIEWS | _kinds(
    "Add Cast CastLike Ceil CenterCropPad Col2Im Compress Concat CumSum DepthToSpace Dropout "
    "Expand Floor Gather GatherND GlobalAveragePool MaxUnpool Mean Neg Pad ReduceMean "
    "ReduceSum Resize ReverseSequence Round Sign Slice SpaceToDepth Split Sub Sum Tile TopK Transpose Trilu "
    "Upsample Where"
)
_READ_RESULT = _kinds("Exp LogSoftmax Reciprocal Relu Sigmoid Softmax Sqrt Tan Tanh")
_READ_INPUTS = _kinds(
    "Abs Acos Acosh Asin Asinh Atan Atanh BatchNormalization Celu Clip Cos Cosh Div Elu Erf Gelu GridSample "
    "GroupNormalization HardSigmoid HardSwish InstanceNormalization LayerNormalization LeakyRelu Log Max "
    "MaxPool Min Mish PRelu RMSNormalization Selu Sin Sinh Softplus Softsign Swish ThresholdedRelu "
    "AveragePool GatherElements"  # PyTorch saves the input of these for its shape
)
PRODUCTS = _kinds("Conv ConvTranspose Einsum Gemm MatMul Mul")  # each factor's gradient reads the others
_SCATTERS = _kinds("ScatterElements ScatterND")
_MASKED = _kinds("Dropout MaxPool TopK")  # their second result is a mask or indices

# How many leading inputs take a gradient, where later floats are settings or statistics.
_TRAINED_INPUTS = {
    **dict.fromkeys(RANDOM | SHAPE_READERS | _kinds("DequantizeLinear EyeLike OneHot Range"), 0),
    **dict.fromkeys(_kinds("CastLike Clip Dropout Pad Resize RotaryEmbedding Upsample"), 1),
    "BatchNormalization": 3,
}


def differentiable_inputs(operation: Operation, tensors: Tensors) -> list[str]:
    inputs = operation.inputs[: _TRAINED_INPUTS.get(operation.kind)]
    return [name for name in inputs if name and tensors[name].is_float]


def reads(operation: Operation, wanted: Collection[str], tensors: Tensors) -> list[str]:
    """For the gradients of the `wanted` inputs. An operator with no rule reads every input and result."""
    kind = operation.kind
    found = [name for name in operation.reads if not tensors[name].is_float]
    if kind in _MASKED and operation.output(1):
        found.append(operation.output(1))
    if kind == "Pad" and operation.attribute("mode") in (b"reflect", b"edge"):
        return [*found, operation.inputs[0]]
    if kind in _READ_NOTHING or (kind in _SCATTERS and operation.attribute("reduction") in (None, b"none")):
        return found
    if kind in _READ_RESULT:
        return [*found, operation.results[0]]
    if kind in PRODUCTS:
        factors = operation.inputs if kind == "Einsum" else operation.inputs[:2]
        trained = [position for position, name in enumerate(factors) if name in wanted]
        return [name for position, name in enumerate(factors) if any(x != position for x in trained)]
    if kind == "Div" and operation.inputs[1] not in wanted:
        return [operation.inputs[1]]
    if kind == "Pow" and operation.inputs[1] not in wanted:
        return operation.reads
    return [*found, *operation.reads] if kind in _READ_INPUTS else [*operation.reads, *operation.results]


def saved_bytes(operation: Operation, tensors: Tensors) -> int:
    """What a training kernel writes for its gradient, beyond the results that the file names."""
    kind = operation.kind
    if not operation.reads:
        return 0
    data, made = tensors[operation.reads[0]], tensors[operation.results[0]]
    if kind in ("Dropout", "MaxPool"):  # a byte of mask, or a 64-bit index
        return 0 if operation.output(1) else made.count * (1 if kind == "Dropout" else 8)
    if kind == "SoftmaxCrossEntropyLoss":
        return 0 if operation.output(1) else data.size
    if kind in RECURRENT_GATES:  # the gates, and two states for each step
        gates = costs.workspace(operation, tensors)
        return gates + 2 * gates // RECURRENT_GATES[kind]
    if kind == "Attention":
        return costs.workspace(operation, tensors)
    return 2 * 4 * _normalised_groups(operation, data)  # a mean and a deviation, in single precision


def _normalised_groups(operation: Operation, data: Tensor) -> int:
    match operation.kind:
        case "BatchNormalization":
            return math.prod(data.shape[1:2])
        case "InstanceNormalization":
            return math.prod(data.shape[:2])
        case "GroupNormalization":
            return data.shape[0] * int(operation.attribute("num_groups", 1))
        case "LayerNormalization" | "RMSNormalization":
            return math.prod(data.shape[: operation.attribute("axis", -1)])
    return 0
