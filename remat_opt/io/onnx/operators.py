"""The kinds of operator that need their own treatment in a forward pass."""

from remat_opt.io.onnx.model import Operation

VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}  # the same bytes under another shape
SHAPE_READERS = {"Shape", "Size"}
RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
RECURRENT_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# Some opsets infer nothing for these. The first result is like the first input, and the rest like this one.
SHAPED_LIKE_INPUT = {"BatchNormalization": 1, "Dropout": 0, "GroupNormalization": 0}


def may_reduce_batch(operation: Operation, result: str) -> bool:
    """Whether a result may keep its size when its inputs grow."""
    if operation.kind in ("BatchNormalization", "DynamicQuantizeLinear"):
        return result != operation.outputs[0]
    return operation.kind.startswith("Reduce") or operation.kind.endswith("Loss")
