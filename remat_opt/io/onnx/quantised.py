"""Finding the groups that stand for one operation on integers.

In ONNX's QDQ form, such an operation is written in floats: DequantizeLinear on each input, the operator, and
QuantizeLinear on each result. A runtime never makes those floats.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from remat_opt.io.onnx.model import Model, Operation, Tensors
from remat_opt.io.onnx.operators import RANDOM, SHAPE_READERS, VIEWS
from remat_opt.io.onnx.values import Unknown, Values
from remat_opt.io.program import Attributes

_QUANTISE, _DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}  # with float weights, these run in floats
_NEVER_FUSED = VIEWS | RANDOM | SHAPE_READERS | {"Dropout", _DEQUANTISE}


class Quantised(NamedTuple):
    """A float tensor that exists only as the integers in `name`, which may have another shape."""

    name: str
    shape: tuple[int, ...]
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int


Argument = str | Quantised


class Group(NamedTuple):
    """`attributes` are those of what it has taken in after the operator."""

    inputs: list[Argument]
    outputs: list[Argument]
    attributes: Attributes


def name_of(argument: Argument) -> str:
    return argument if isinstance(argument, str) else argument.name


class Groups:
    """`by_operator` holds each group under its main node, and `absorbed` the nodes that then never run."""

    def __init__(self, model: Model, tensors: Tensors, values: Values) -> None:
        self._tensors, self._values, self._outputs = tensors, values, set(model.outputs)
        self._readers: dict[str, list[Operation]] = {}
        for operation in (x for x in model.operations if x.kind not in SHAPE_READERS):
            for name in operation.reads:
                self._readers.setdefault(name, []).append(operation)
        self._dequantised: dict[str, Quantised] = {}
        for operation in model.operations:
            self._note_dequantised(operation)
        self.by_operator: dict[Operation, Group] = {}
        self.absorbed: set[Operation] = set()
        for operation in model.operations if self._dequantised else ():
            if operation.kind not in _NEVER_FUSED and operation not in self.absorbed:
                self._fuse(operation)
        for operation in reversed(model.operations):
            if operation.output(0) in self._dequantised and self._is_read_only_by_groups(operation.output(0)):
                self.absorbed.add(operation)

    def as_quantised(self, name: str) -> Argument:
        """A model's input or output, with the scale that the groups give it."""
        arguments = (x for group in self.by_operator.values() for x in (*group.inputs, *group.outputs))
        found = (x for x in arguments if isinstance(x, Quantised) and x.name == name)
        return next((x._replace(shape=self._tensors[name].shape) for x in found), name)

    def is_superseded(self, weight: str) -> bool:
        """Whether only its quantised copy is used, as after training for quantisation."""
        readers = self._readers.get(weight, []) if self.by_operator else []
        return bool(readers) and all(x.kind == _QUANTISE and x.inputs[0] == weight for x in readers)

    def _note_dequantised(self, operation: Operation) -> None:
        found, result = self._dequantised.get(operation.input(0)), operation.output(0)
        if operation.kind == _DEQUANTISE:
            found = self.quantised(operation, operation.input(0))
        elif operation.kind not in VIEWS or (found and len(found.scales) > 1):
            return
        if found and result:
            self._dequantised[result] = found._replace(shape=self._tensors[result].shape)

    def quantised(self, conversion: Operation, integers: str) -> Quantised | None:
        """The integers that a node converts from or to, if their scale is a constant."""
        if conversion.attribute("block_size") or not all(map(self._values.is_constant, conversion.reads[1:])):
            return None
        shape, scales, zero_points = self._tensors[integers].shape, [], []
        with suppress(Unknown):  # they are in absent external data, and the sizes hold all the same
            scales = np.ravel(self._values.of(conversion.input(1))).astype(float).tolist()
            zero_points = [0] * len(scales)
            if conversion.input(2):
                zero_points = np.ravel(self._values.of(conversion.input(2))).astype(int).tolist()
        axis = conversion.attribute("axis", 1) % max(len(shape), 1) if len(scales) > 1 else 0
        return Quantised(integers, shape, tuple(scales), tuple(zero_points), axis)

    def _fuse(self, operation: Operation) -> None:
        is_constant, known = self._values.is_constant, self._dequantised
        floats = [name for name in operation.reads if self._tensors[name].is_float and name not in known]
        if (
            known.keys().isdisjoint(operation.reads)
            or all(map(is_constant, operation.reads))
            or not all(map(is_constant, floats))
            or (operation.kind in _PRODUCTS and set(floats).intersection(operation.inputs[:2]))
        ):
            return
        group, tails = Group([known.get(name, name) for name in operation.inputs], [], {}), []
        if operation.kind == _QUANTISE:  # integers to integers
            group.inputs[1:] = []
            group.outputs.append(self.quantised(operation, operation.output(0)) or "")
        else:
            for name in operation.outputs:
                output, tail = self._follow(operation, name, group)
                group.outputs.append(output)
                tails += tail
        made = [x for x in group.outputs if x]
        if len(made) == len(operation.results) and any(isinstance(x, Quantised) for x in made):
            self.by_operator[operation] = group
            self.absorbed.update(tails)

    def _follow(self, operation: Operation, name: str, group: Group) -> tuple[Argument, list[Operation]]:
        """The integers that a result becomes, and the nodes up to there. An empty name if it stays float."""
        if not name or not self._tensors[name].is_float:
            return name, []
        shape, tail = self._tensors[name].shape, list[Operation]()
        while name not in self._outputs and len(readers := self._readers.get(name, [])) == 1:
            tail.append(reader := readers[0])
            others = [x for x in reader.reads if x != name]
            if not all(map(self._values.is_constant, others)):
                break
            if reader.kind == _QUANTISE and (found := self.quantised(reader, reader.output(0))):
                if len(found.scales) <= 1 or found.shape == shape:
                    return found._replace(shape=shape), tail
                break
            if reader.kind == "Add" and operation.kind == "MatMul" and len(tail) == 1:
                if not others or self._tensors[others[0]].shape != shape[-1:]:
                    break
                group.inputs.append(self._dequantised.get(others[0], others[0]))
            elif reader.kind not in VIEWS:
                if group.attributes or len(operation.results) > 1 or not (limits := self._limits(reader)):
                    break
                group.attributes.update(limits)
            name = reader.output(0)
        return "", []

    def _limits(self, clamp: Operation) -> Attributes:
        if clamp.kind != "Clip":
            return {"output_min": [0.0]} if clamp.kind == "Relu" else {}
        try:
            limits = {
                end: self._values.of(clamp.input(k)).item() if clamp.input(k) else clamp.attribute(end)
                for k, end in enumerate(("min", "max"), 1)
            }
        except Unknown:
            return {}
        return {f"output_{end}": [float(x)] for end, x in limits.items() if x is not None}

    def _is_read_only_by_groups(self, name: str) -> bool:
        readers = self._readers.get(name, [])
        return name not in self._outputs and all(x in self.absorbed or x in self.by_operator for x in readers)
