"""Deriving a backward pass, as autograd would run it."""

from collections import Counter

from remat_opt.core.graph.roofline import estimate_seconds
from remat_opt.errors import GraphError
from remat_opt.io.draft import DraftCall
from remat_opt.io.onnx import costs, gradients
from remat_opt.io.onnx.forward import ForwardPass, layer_of
from remat_opt.io.onnx.model import Operation

_SUMS = {"Add", "Sum"}  # an input of the result's size takes the result's gradient as it is
_WEIGHTED = {"Conv", "ConvTranspose", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}  # by their second input
_QUANTISERS = {"DynamicQuantizeLinear", "QuantizeLinear"}


def add_backward_pass(forward: ForwardPass) -> None:
    if folded := next(filter(_has_folded_normalisation, forward.model.operations), None):
        raise GraphError(
            f"The exporter folded a batch normalisation into node {folded}, so real training holds more "
            "than this file shows. Export in training mode with optimize=False, or with dynamo=False and "
            "training=TrainingMode.TRAINING."
        )
    _BackwardPass(forward).add()


def _has_folded_normalisation(operation: Operation) -> bool:
    """PyTorch's older exporter renames such a weight, and its newer one notes the rule that it applied."""
    notes = (str(entry.value) for entry in operation.proto.metadata_props)
    return operation.input(2).startswith("onnx::Conv_") or any("FuseBatchNorm" in note for note in notes)


class _BackwardPass:
    """Tensors go by the name of their storage, so a view needs no gradient of its own."""

    def __init__(self, forward: ForwardPass) -> None:
        self._forward, self._draft = forward, forward.draft
        self._tensors, self._storage = forward.tensors, forward.storage
        self._operations = [
            x for x in forward.model.operations if x.results and self._storage[x.results[0]] == x.results[0]
        ]
        self._weights = set(filter(self._can_be_weight, [*forward.model.initializers, *self._fed_weights()]))
        self._trained = set(self._weights)  # the weights, and all that depends on one differentiably
        for operation in self._operations:
            self._mark_trained(operation)
        self._uses = Counter(name for operation in self._operations for name in self._wanted(operation))
        self._gradients: dict[str, str] = {}  # by activation, the id of its gradient so far
        self._fixed_gradients: dict[str, str] = {}  # the same for what lies in fixed_ram
        self._reached: set[str] = set()  # the tensors in fixed_ram that take a gradient

    def add(self) -> None:
        for name in dict.fromkeys(self._storage[name] for name in self._forward.model.outputs):
            if name in self._trained and name in self._draft.nodes:
                self._add_loss(name)
            else:
                self._draft.keep_to_the_end(name)
        if not self._gradients:
            raise GraphError(
                "No output depends differentiably on a weight, so there is nothing to train. Export the "
                "model with its weights, and with its scores or its loss as an output."
            )
        for operation in reversed(self._operations):
            if self._reached.intersection(operation.results):  # such as a weight's Transpose
                self._reached.update(self._wanted(operation))
            elif arriving := [self._gradients.pop(x) for x in operation.results if x in self._gradients]:
                self._add_gradient(operation, arriving)
        self._draft.fixed_ram += sum(self._tensors[name].size for name in self._reached & self._weights)

    def _fed_weights(self) -> list[str]:
        """A model that was exported without its weights takes them as inputs, after the data."""
        later = list(self._forward.model.inputs)[1:]
        operands = {x.input(1) for x in self._operations if x.kind in _WEIGHTED or "Normalization" in x.kind}
        return later if operands.intersection(later) else []

    def _can_be_weight(self, name: str) -> bool:
        return self._tensors[name].is_float and bool(self._tensors[name].shape)

    def _mark_trained(self, operation: Operation) -> None:
        is_constant = operation.results[0] in self._forward.constants
        if operation.kind in _QUANTISERS and not is_constant:
            raise GraphError(
                f"Node {operation} turns an activation into integers, which no gradient passes. Train the "
                "model as it was before quantisation."
            )
        if self._wanted(operation):
            self._trained.update(name for name in operation.results if self._tensors[name].is_float)
        elif is_constant:
            made = [name for name in operation.results if self._can_be_weight(name)]
            self._weights.update(made)
            self._trained.update(made)

    def _wanted(self, operation: Operation) -> list[str]:
        """The inputs whose gradients are computed, once for each time that they are read."""
        if operation.kind == "Identity":  # a weight of its own, as it is no view
            return []
        inputs = gradients.differentiable_inputs(operation, self._tensors)
        return [self._storage[name] for name in inputs if self._storage[name] in self._trained]

    def _new_gradient(self, name: str) -> str:
        return self._forward.new_tensor(f"{name}_grad", self._tensors[name])

    def _add_loss(self, output: str) -> None:
        gradient, size = self._new_gradient(output), self._tensors[output].size
        call = DraftCall("LossGrad", [output], [gradient], {})
        self._draft.add({gradient: size}, [output], estimate_seconds(0, 2 * size), call, backward=True)
        self._gradients[output] = gradient

    def _add_gradient(self, operation: Operation, arriving: list[str]) -> None:
        wanted, made = self._wanted(operation), self._tensors[operation.results[0]]
        fixed = [name for name in wanted if name not in self._draft.nodes]
        activations = [name for name in wanted if name in self._draft.nodes]
        passed = [x for x in activations if operation.kind in _SUMS and self._tensors[x].size == made.size]
        computed = {x: self._new_gradient(x) for x in dict.fromkeys(activations) if x not in passed}
        self._reached.update(fixed)
        if computed or fixed:
            sizes = {gradient: self._tensors[name].size for name, gradient in computed.items()}
            # These cannot be written straight into a weight's gradient, but are added to one.
            added = [name for name in fixed if name not in self._weights or self._uses[name] > 1]
            scratch = sum(self._tensors[name].size for name in added)
            results = sizes or {self._draft.new_id(f"{fixed[0]}_grad"): 0}
            for name in (x for x in fixed if x not in self._fixed_gradients):
                self._fixed_gradients[name] = self._forward.new_tensor(
                    f"{name}_gradient", self._tensors[name]
                )
            inputs = [self._storage.get(name, name) for name in operation.inputs]
            outputs = [computed.get(x) or self._fixed_gradients.get(x) for x in inputs]
            reads = [*arriving, *self._reads(operation, wanted)]
            self._draft.add(
                results,
                reads,
                costs.seconds(operation, self._tensors) * self._passes(operation, wanted),
                DraftCall(f"{operation.kind}Grad", reads, outputs, self._forward.attributes_of(operation)),
                layer_of(operation),
                workspace=scratch + costs.workspace(operation, self._tensors),
                backward=True,
                recomputable=not added,
            )
        for name, gradient in (*computed.items(), *((name, arriving[0]) for name in passed)):
            self._accumulate(name, gradient)

    def _reads(self, operation: Operation, wanted: list[str]) -> list[str]:
        names = [name for name in operation.reads if self._storage[name] in wanted]
        found = [self._storage[name] for name in gradients.reads(operation, names, self._tensors)]
        saved = self._forward.saved.get(operation)
        return found if saved is None else [*found, saved]

    def _passes(self, operation: Operation, wanted: list[str]) -> int:
        """The gradient's time as a multiple of the forward time: a product runs once for each factor."""
        if operation.kind in gradients.PRODUCTS:
            return max(1, sum(self._storage[name] in wanted for name in operation.inputs[:2]))
        return 2 if costs.workspace(operation, self._tensors) else 1

    def _accumulate(self, name: str, gradient: str) -> None:
        if name in self._gradients:
            terms, size = [self._gradients[name], gradient], self._tensors[name].size
            gradient = self._new_gradient(name)
            seconds = estimate_seconds(self._tensors[name].count, 3 * size)
            self._draft.add(
                {gradient: size},
                terms,
                seconds,
                DraftCall("SumOfGrads", terms, [gradient], {}),
                backward=True,
            )
        self._gradients[name] = gradient
