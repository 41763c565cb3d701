"""Every tensor's type and shape, by the `onnx` package's inference, one node at a time.

Its pass over a whole graph loses track of shapes that the model computes. The shapes that the file states for
results are ignored, as they may be those of the exporter's example.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from onnx import helper, numpy_helper, shape_inference

from remat_opt.errors import GraphError
from remat_opt.io.onnx.dimensions import Dimensions
from remat_opt.io.onnx.loading import CUT_REMEDY
from remat_opt.io.onnx.model import Model, Operation, Tensor, Tensors, bits_of
from remat_opt.io.onnx.operators import SHAPED_LIKE_INPUT, VIEWS
from remat_opt.io.onnx.runtime_operators import is_runtime_operator, result_of
from remat_opt.io.onnx.values import Absent, Unknown, Values

_MAX_ARGUMENT = 2**16  # elements in a list of sizes, axes or scales


class Mismatch(GraphError):
    """A node cannot take inputs of these shapes."""


class Shapes:
    def __init__(self, model: Model, inputs: Tensors, dimensions: Dimensions) -> None:
        self._model, self._dimensions = model, dimensions
        self.tensors = model.initializers | inputs
        self.values = Values(model, self.tensors)

    def infer(self) -> Tensors:
        for operation in self._model.operations:
            self.tensors.update(self.results_of(operation))
        return self.tensors

    def results_of(self, operation: Operation) -> Tensors:
        if is_runtime_operator(operation):
            try:
                return dict.fromkeys(operation.results, result_of(operation, self.tensors))
            except Exception as cause:  # the C++ library raises several unrelated types
                raise self._mismatch(operation, cause) from None
        arguments = [x for x in operation.reads if self._is_argument(self.tensors[x])]
        # Most lists of floats are weights, so they are read only if the integers do not settle it.
        types = self._types(operation, [x for x in arguments if not self.tensors[x].is_float])
        if not all(_is_settled(types.get(name)) for name in operation.results):
            types = self._types(operation, arguments)
        results = {name: self._tensor(operation, name, types.get(name)) for name in operation.results}
        for name, tensor in results.items():
            is_resized = operation.kind in VIEWS and tensor.count != self.tensors[operation.inputs[0]].count
            if is_resized or min(tensor.shape, default=0) < 0:
                raise self._mismatch(operation, f"{name!r} would have the shape {list(tensor.shape)}")
        if operation.kind in ("Resize", "Upsample"):
            return {name: self._resized(operation, tensor) for name, tensor in results.items()}
        return results

    def _resized(self, operation: Operation, inferred: Tensor) -> Tensor:
        """onnxruntime scales in single precision, where 10 times 0.7 is 7 and not just under it."""
        name, scales = (
            operation.input(1 if len(operation.inputs) == 2 else 2),
            operation.attribute("scales", ()),
        )
        with suppress(Unknown):
            scales = self.values.of(name) if name else scales
        shape, before = list(inferred.shape), self.tensors[operation.inputs[0]].shape
        for axis, scale in zip(operation.attribute("axes", range(len(shape))), scales, strict=False):
            shape[axis] = max(shape[axis], int(np.float32(scale) * np.float32(before[axis])))
        return Tensor(inferred.element, tuple(shape))

    @staticmethod
    def _is_argument(tensor: Tensor) -> bool:
        return len(tensor.shape) <= 1 and tensor.count <= _MAX_ARGUMENT

    def _types(self, operation: Operation, arguments: list[str]) -> dict[str, Any]:
        data = {}
        for name in arguments:
            with suppress(Unknown):
                data[name] = numpy_helper.from_array(self.values.of(name), name)
        types = {
            name: helper.make_tensor_type_proto(self.tensors[name].element, self.tensors[name].shape)
            for name in operation.reads
        }
        node, schema = operation.proto, operation.schema()
        opsets = [helper.make_opsetid(*opset) for opset in operation.opsets.items()]
        try:
            if schema.has_type_and_shape_inference_function:
                return dict(
                    shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
                )
            # An operator that is defined by other operators is only inferred as part of a model.
            graph = helper.make_graph([node], "node", [helper.make_value_info(*x) for x in types.items()], [])
            whole = helper.make_model(graph, opset_imports=opsets)
            return {x.name: x.type for x in shape_inference.infer_shapes(whole).graph.value_info}
        except Exception as cause:  # the C++ library raises several unrelated types
            raise self._mismatch(operation, cause) from None

    def _tensor(self, operation: Operation, name: str, kind: Any) -> Tensor:
        if kind is not None and kind.WhichOneof("value") and not _has_sized_elements(kind):
            raise GraphError(
                f"Node {operation} makes {name!r}, which is a sequence, a map, an optional or text, and has "
                f"no known size. Export the model with plain tensors, or {CUT_REMEDY}."
            )
        element = 0 if kind is None else kind.tensor_type.elem_type
        if _is_settled(kind):
            return Tensor(element, tuple(x.dim_value for x in kind.tensor_type.shape.dim))
        if operation.kind in SHAPED_LIKE_INPUT:
            first = name == operation.outputs[0]
            like = self.tensors[operation.inputs[0 if first else SHAPED_LIKE_INPUT[operation.kind]]]
            return Tensor(element or like.element, like.shape)
        try:
            value = self.values.of(name)  # as for NonZero of a constant
            return Tensor(element or helper.np_dtype_to_tensor_dtype(value.dtype), np.shape(value))
        except Unknown as unknown:
            reason = self._reason(operation) or unknown
        cause = f"onnx cannot infer the shape of {name!r} at node {operation}: it depends on {reason}."
        if isinstance(reason, Absent):
            raise GraphError(f"{cause} Put that file beside the model.")
        if not (element and kind.tensor_type.HasField("shape")):
            raise GraphError(
                f"{cause} Export it with constant arguments and a recent opset, or {CUT_REMEDY}."
            )
        shape = (
            x.dim_value if x.HasField("dim_value") else self._dimensions.of_result(name, axis, cause)
            for axis, x in enumerate(kind.tensor_type.shape.dim)
        )
        return Tensor(element, tuple(shape))

    def _reason(self, operation: Operation) -> Unknown | None:
        """Why an argument after the data, such as a target shape, is unknown."""
        try:
            for name in operation.reads[1:]:
                if self._is_argument(self.tensors[name]):
                    self.values.of(name)
        except Unknown as unknown:
            return unknown
        return None

    def _mismatch(self, operation: Operation, cause: object) -> Mismatch:
        detail = " ".join(str(cause).split())[:300]
        shapes = ", ".join(str(list(self.tensors[name].shape)) for name in operation.reads)
        return Mismatch(
            f"Node {operation} cannot take inputs of the shapes {shapes}: {detail.rstrip('.')}. "
            "Check the dimensions given, or export the model again with these axes dynamic."
        )


def _has_sized_elements(kind: Any) -> bool:
    element = kind.tensor_type.elem_type
    return bool(kind.HasField("tensor_type")) and (element == 0 or bits_of(element) is not None)


def _is_settled(kind: Any) -> bool:
    if kind is None or not (kind.tensor_type.elem_type and kind.tensor_type.HasField("shape")):
        return False
    return all(x.HasField("dim_value") for x in kind.tensor_type.shape.dim)
