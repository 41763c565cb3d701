"""Sorting a model's tensors into constants, views and the results of operations."""

from typing import Any

import numpy as np
import onnx

from remat_opt.io.draft import Draft, DraftCall
from remat_opt.io.onnx import costs, gradients
from remat_opt.io.onnx.model import Model, Operation, Tensor, Tensors
from remat_opt.io.onnx.operators import RANDOM, SHAPE_READERS, VIEWS
from remat_opt.io.onnx.quantised import Argument, Group, Groups, Quantised, name_of
from remat_opt.io.onnx.runtime_operators import is_runtime_operator
from remat_opt.io.onnx.values import Unknown, Values
from remat_opt.io.program import Attributes, Home, Value

_MAX_SHAPE_COUNT = 64  # elements; more than this, computed from shapes, is a mask or the like


class ForwardPass:
    def __init__(self, model: Model, tensors: Tensors, training: bool) -> None:
        self.model, self.tensors, self._training = model, tensors, training
        self.draft = Draft(tensors)
        self.draft.fixed_ram = sum(tensors[name].size for name in model.inputs)
        self.storage = {name: name for name in tensors}  # the tensor that owns a view's bytes
        self.constants = set(model.initializers)
        self.saved: dict[Operation, str] = {}  # the further result that is made only for the gradient
        self._sizes: set[str] = set()  # arithmetic on shapes, which is settled before the model runs
        self.values = Values(model, tensors)
        self.groups = Groups(model, tensors, self.values)
        weights = (name for name in model.initializers if not self.groups.is_superseded(name))
        self.constant_bytes = sum(tensors[name].size for name in weights)
        fused, absorbed = ({}, set()) if training else (self.groups.by_operator, self.groups.absorbed)
        for operation in model.operations:
            if operation in fused:
                self._add_group(operation, fused[operation])
            elif operation.results and operation not in absorbed:
                self._add(operation)
        if not training:
            for name in model.outputs:
                self.draft.keep_to_the_end(self.storage[name])

    def new_tensor(self, wanted: str, tensor: Tensor) -> str:
        """One that the file does not have."""
        name = self.draft.new_id(wanted)
        self.tensors[name], self.storage[name] = tensor, name
        return name

    def describe(self, argument: Argument) -> Value:
        name = name_of(argument)
        tensor, storage = self.tensors[name], self.storage[name]
        is_constant = storage in self.constants or storage in self._sizes
        home: Home = "arena" if storage in self.draft.nodes else "weights" if is_constant else "fixed"
        value = Value(name, storage, home, tensor.type_name, tensor.shape, tensor.size)
        return value._replace(**argument._asdict()) if isinstance(argument, Quantised) else value

    def attributes_of(self, operation: Operation) -> Attributes:
        """With the defaults of its opset, which firmware then need not know."""
        given = list(operation.proto.attribute)
        if not is_runtime_operator(operation):
            given[:0] = [x.default_value for _, x in sorted(operation.schema().attributes.items())]
        found = {str(x.name): value for x in given if (value := _plain(x)) is not None}
        return self._defaults_by_rank(operation, found.get("auto_pad")) | found

    def _defaults_by_rank(self, operation: Operation, auto_pad: object) -> Attributes:
        """Those that the schema gives only in words."""
        if is_runtime_operator(operation) or not operation.reads:
            return {}
        rank = len(self.tensors[operation.reads[0]].shape)
        defaults: Attributes = {
            "perm": [*range(rank)][::-1],
            "strides": [1] * (rank - 2),
            "dilations": [1] * (rank - 2),
        }
        if auto_pad in ("NOTSET", "VALID"):
            defaults["pads"] = [0] * 2 * (rank - 2)
        if "Conv" in operation.kind:
            weights = operation.inputs[3 if operation.kind == "QLinearConv" else 1]
            defaults["kernel_shape"] = [*self.tensors[weights].shape[2:]]
        known = operation.schema().attributes
        return {name: value for name, value in defaults.items() if name in known}

    def _add(self, operation: Operation) -> None:
        made = [self.tensors[name] for name in operation.results]
        is_random = self._is_random(operation)
        is_constant = not is_random and self.constants.issuperset(operation.reads)
        is_settled = not is_random and all(x in self.constants or x in self._sizes for x in operation.reads)
        is_size = operation.kind in SHAPE_READERS or (
            is_settled and not is_constant and all(x.count <= _MAX_SHAPE_COUNT for x in made)
        )
        if is_size or is_constant:
            (self._sizes if is_size else self.constants).update(operation.results)
        if self._is_view(operation, is_constant):
            self.storage[operation.results[0]] = self.storage[operation.inputs[0]]
        elif is_size or is_constant:
            self.constant_bytes += sum(tensor.size for tensor in made)
        else:
            group = Group([*operation.inputs], [*operation.outputs], {})
            if ends := {"DequantizeLinear": group.inputs, "QuantizeLinear": group.outputs}.get(
                operation.kind
            ):
                ends[0] = self.groups.quantised(operation, name_of(ends[0])) or ends[0]
            if self._training and (size := gradients.saved_bytes(operation, self.tensors)):
                saved = Tensor(onnx.TensorProto.UINT8, (size,))
                self.saved[operation] = self.new_tensor(f"{operation.results[0]}_saved", saved)
                group.outputs.append(self.saved[operation])
            self._add_call(operation, operation.kind, group, recomputable=not is_random)

    def _add_group(self, operation: Operation, group: Group) -> None:
        if operation.kind != "QuantizeLinear":
            self._add_call(operation, operation.kind, group)
            return
        source, result = (self.describe(x) for x in (*group.inputs, *group.outputs))
        if (
            source.scales
            and source._replace(name=result.name, storage=result.storage, home=result.home) == result
        ):
            self.storage[result.name] = source.storage
        else:
            self._add_call(operation, "Identity", group)

    def _add_call(self, operation: Operation, kind: str, group: Group, recomputable: bool = True) -> None:
        reads, results = ([name_of(x) for x in part if x] for part in (group.inputs, group.outputs))
        attributes = (self.attributes_of(operation) if kind == operation.kind else {}) | group.attributes
        self.draft.add(
            {name: self.tensors[name].size for name in results},
            [self.storage[name] for name in reads],
            costs.seconds(
                operation, self.tensors, reads, [x for x in results if x != self.saved.get(operation)]
            ),
            DraftCall(
                kind, [x or None for x in group.inputs], [x or None for x in group.outputs], attributes
            ),
            layer_of(operation),
            workspace=costs.workspace(operation, self.tensors),
            recomputable=recomputable,
        )

    def _is_view(self, operation: Operation, is_constant: bool) -> bool:
        if operation.kind in ("Cast", "CastLike"):
            return self.tensors[operation.inputs[0]] == self.tensors[operation.results[0]]
        # An exporter stores equal weights once, and gives the others as an Identity of it.
        return operation.kind in VIEWS and not (is_constant and operation.kind == "Identity")

    def _is_random(self, operation: Operation) -> bool:
        if operation.kind != "Dropout":
            return operation.kind in RANDOM
        try:
            return self._training or bool(operation.input(2) and self.values.of(operation.input(2)).any())
        except Unknown:  # the caller chooses the mode
            return True


def layer_of(operation: Operation) -> str:
    """What constraints pick by. Exporters name a node by its path, as in /encoder/layer.0/MatMul."""
    return str(operation.proto.name.strip("/").replace("/", "."))


def _plain(attribute: Any) -> str | list[int] | list[float] | None:
    kinds = onnx.AttributeProto
    if attribute.type in (kinds.STRING, kinds.STRINGS):
        return b",".join(attribute.strings or [attribute.s]).decode(errors="replace")
    if attribute.type in (kinds.INT, kinds.INTS, kinds.FLOAT, kinds.FLOATS):
        return list(np.ravel(onnx.helper.get_attribute_value(attribute)).tolist())
    return None
