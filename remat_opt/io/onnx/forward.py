"""Sorting a model's tensors into constants, views and the results of operations."""

from remat_opt.io.onnx import costs, gradients
from remat_opt.io.onnx.draft import Draft
from remat_opt.io.onnx.model import Model, Operation, Tensors
from remat_opt.io.onnx.operators import RANDOM, SHAPE_READERS, VIEWS
from remat_opt.io.onnx.values import Unknown, Values

_MAX_SHAPE_COUNT = 64  # elements; more than this, computed from shapes, is a mask or the like


class ForwardPass:
    def __init__(self, model: Model, tensors: Tensors, training: bool) -> None:
        self.model, self.tensors, self._training = model, tensors, training
        self.draft = Draft(tensors)
        self.draft.fixed_ram = sum(tensors[name].size for name in (*model.inputs, *model.initializers))
        self.storage = {name: name for name in tensors}  # the tensor that owns a view's bytes
        self.constants = set(model.initializers)
        self.saved: dict[Operation, str] = {}  # the further result that is made only for the gradient
        self._sizes: set[str] = set()  # arithmetic on shapes, which is settled before the model runs
        self._values = Values(model, tensors)
        for operation in model.operations:
            if operation.results:
                self._add(operation)
        if not training:
            for name in model.outputs:
                self.draft.keep_to_the_end(self.storage[name])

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
            self.draft.fixed_ram += sum(tensor.size for tensor in made)
        else:
            results = {name: self.tensors[name].size for name in operation.results}
            if self._training and (size := gradients.saved_bytes(operation, self.tensors)):
                self.saved[operation] = self.draft.new_id(f"{operation.results[0]}_saved")
                results[self.saved[operation]] = size
            self.draft.add(
                results,
                [self.storage[name] for name in operation.reads],
                costs.seconds(operation, self.tensors),
                workspace=costs.workspace(operation, self.tensors),
                recomputable=not is_random,
                extra=labels(operation),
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
            return self._training or bool(operation.input(2) and self._values.of(operation.input(2)).any())
        except Unknown:  # the caller chooses the mode
            return True


def labels(operation: Operation, suffix: str = "") -> dict[str, str]:
    """What constraints pick by. Exporters name a node by its path, as in /encoder/layer.0/MatMul."""
    layer = operation.proto.name.strip("/").replace("/", ".")
    return {"op": operation.kind + suffix} | ({"layer": layer} if layer else {})
