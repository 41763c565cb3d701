"""From a TensorFlow Lite file to a graph."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from remat_opt._support.files import PathLike
from remat_opt._support.reading import read_bytes
from remat_opt._support.units import padded
from remat_opt.core.graph import Graph
from remat_opt.core.graph.roofline import estimate_seconds
from remat_opt.errors import GraphError
from remat_opt.io.draft import Draft, DraftCall
from remat_opt.io.program import MAX_MODEL_BYTES, MICRO_ALIGNMENT, Home, Source, Value, digest_of
from remat_opt.io.tflite.model import (
    DAMAGED,
    attributes_of,
    is_custom,
    kind_of,
    load,
    numbers,
    size_of,
    text,
    type_of,
)
from remat_opt.io.tflite.scratch import scratch_bytes

_CONTROL_FLOW = {"IF", "WHILE", "STABLEHLO_WHILE", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE"}
_STATEFUL = {
    *("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"),
    *("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"),
}


def read_model(path: PathLike, weights_in_flash: bool, overrides: Mapping[str, Any]) -> Graph:
    data = read_bytes(path, MAX_MODEL_BYTES)
    try:
        main = MainGraph(load(data))
        draft, source = main.draft, Source("TFLite", digest_of(data), {})
        program = draft.program(source, main.describe, main.inputs, main.outputs)
    except (LookupError, TypeError, AttributeError):  # an index or a table that is not there
        raise GraphError(DAMAGED) from None
    draft.fixed_ram += 0 if weights_in_flash else main.constant_bytes
    return draft.graph(path, program, overrides)


def read_constants(data: bytes, names: Iterable[str]) -> dict[str, bytes] | str:
    """Their bytes, or else why they cannot be had."""
    main = MainGraph(load(data))
    number_of = {name: number for number, name in enumerate(main.names)}
    found = {name: main.constants[number_of[name]].tobytes() for name in names}
    if any(len(content) != size_of(main.tensors[number_of[name]]) for name, content in found.items()):
        return "the model has them sparse or compressed"
    return found


class MainGraph:
    """The first subgraph. `storage` has the node of each tensor in the arena, by the tensor's number."""

    def __init__(self, model: Any) -> None:
        self.model, graph = model, model.subgraphs[0]
        self.tensors, self.draft = graph.tensors, Draft()
        self.inputs, self.outputs = numbers(graph.inputs), numbers(graph.outputs)
        self.names = [self.draft.new_id(text(x.name) or f"tensor_{k}") for k, x in enumerate(self.tensors)]
        buffers = [model.buffers[x.buffer].data for x in self.tensors]
        self._variables = {k for k, x in enumerate(self.tensors) if x.isVariable}
        self.constants = {
            k: x for k, x in enumerate(buffers) if x is not None and len(x) and k not in self._variables
        }
        self.constant_bytes = sum(
            {self.tensors[k].buffer: len(x) for k, x in self.constants.items()}.values()
        )
        self.draft.fixed_ram = sum(size_of(self.tensors[k]) for k in self._variables)
        self.storage: dict[int, str] = {}
        self.runs: dict[str, list[Any]] = {}  # by operation: its operator, and then the views of its results
        self._operation_of: dict[str, str] = {}  # by node
        self._assigned: set[int] = set()
        # One operation makes all the inputs, and all others follow it, since the caller fills them first.
        self._start = self.draft.new_id("start")
        self._add([], self.inputs, DraftCall("INPUT", [], self.inputs, {}), 0, recomputable=False)
        for operator in graph.operators or ():
            self._add_operator(operator)
        for number in self.outputs:
            self._require_made(number, "The model returns")
            self.draft.keep_to_the_end(self.storage.get(number, ""))
        starts = {getattr(x.builtinOptions, "initSubgraphIndex", 0) for x in graph.operators or ()}
        if len(starts | {0}) < len(model.subgraphs):
            raise GraphError(
                "It has several subgraphs, as a model with several signatures does. TFLite Micro runs the "
                "first, and keeps room for them all. Convert it with one signature (signature_keys=)."
            )

    def describe(self, number: int) -> Value:
        tensor, name = self.tensors[number], self.names[number]
        home: Home = "arena" if number in self.storage else "weights" if number in self.constants else "fixed"
        storage = self.storage.get(number, name)
        value = Value(name, storage, home, type_of(tensor), tuple(numbers(tensor.shape)), size_of(tensor))
        if (given := tensor.quantization) is None:
            return value
        scales, zero_points = tuple(numbers(given.scale)), tuple(numbers(given.zeroPoint))
        return value._replace(scales=scales, zero_points=zero_points, axis=given.quantizedDimension)

    def _add_operator(self, operator: Any) -> None:
        kind, inputs, outputs = (
            kind_of(self.model, operator),
            numbers(operator.inputs),
            numbers(operator.outputs),
        )
        if kind in _CONTROL_FLOW:
            raise GraphError(
                f"It has the operator {kind}, so what runs depends on the data. Convert the model with one "
                "branch taken and its loops unrolled."
            )
        reads = [number for number in inputs if number >= 0]
        for number in reads:
            self._require_made(number, f"An operator {kind} reads")
        if self._is_view(kind, reads, outputs):
            node = self.storage[outputs[0]] = self.storage[reads[0]]
            self.runs[self._operation_of[node]].append(operator)
            return
        if kind == "ASSIGN_VARIABLE" and reads[0] not in self._assigned:
            self._assigned.add(reads[0])
            self.draft.fixed_ram += size_of(self.tensors[reads[1]])
        has_state = (
            kind in _STATEFUL or is_custom(self.model, operator) or self._variables.intersection(reads)
        )
        moved = sum(size_of(self.tensors[number]) for number in (*reads, *outputs))
        seconds = estimate_seconds(self._flops(kind, reads, outputs), moved)
        call = DraftCall(kind, [x if x >= 0 else None for x in inputs], outputs, attributes_of(operator))
        arguments = [self.tensors[x] if x >= 0 else None for x in inputs]
        scratch = scratch_bytes(kind, arguments, [self.tensors[x] for x in outputs])
        self._add(reads, outputs, call, seconds, workspace=scratch, recomputable=not has_state).append(
            operator
        )

    def _add(
        self, reads: list[int], outputs: list[int], call: DraftCall, seconds: float, **attributes: Any
    ) -> list[Any]:
        results = {}
        for number in outputs:
            if number < 0 or number in self.storage or number in self.constants:
                raise GraphError(DAMAGED)
            if number not in self._variables:
                self.storage[number] = self.names[number]
                results[self.names[number]] = padded(size_of(self.tensors[number]), MICRO_ALIGNMENT)
        if not self.runs:
            results[self._start] = 0
        results = results or {self.draft.new_id(call.operator.lower()): 0}
        nodes = [self.storage[number] for number in reads if number in self.storage]
        self.draft.add(results, nodes or [self._start], seconds, call, **attributes)
        self._operation_of |= dict.fromkeys(results, first := next(iter(results)))
        return self.runs.setdefault(first, [])

    def _is_view(self, kind: str, reads: list[int], outputs: list[int]) -> bool:
        """TFLite Micro's RESHAPE copies nothing where its input and its output have one address."""
        return (
            kind == "RESHAPE"
            and reads[0] in self.storage
            and all(number in self.constants for number in reads[1:])
            and outputs[0] not in self.storage
            and outputs[0] not in self._variables
            and size_of(self.tensors[reads[0]]) == size_of(self.tensors[outputs[0]])
        )

    def _require_made(self, number: int, user: str) -> None:
        known = (self.storage, self.constants, self._variables)
        if not any(number in tensors for tensors in known) and size_of(self.tensors[number]):
            raise GraphError(
                f"{user} {self.names[number]!r}, which has no data and which no earlier operator makes. "
                "Convert the model again."
            )

    def _flops(self, kind: str, reads: list[int], outputs: list[int]) -> int:
        """A multiply-add counts as two. An operator with no rule takes one for each element."""
        shapes = [numbers(self.tensors[number].shape) for number in (*reads, *outputs)]
        match kind:
            case "CONV_2D" | "FULLY_CONNECTED":
                return int(2 * math.prod(shapes[-1]) * math.prod(shapes[1][1:]))
            case "DEPTHWISE_CONV_2D":
                return int(2 * math.prod(shapes[-1]) * math.prod(shapes[1][:-1]))
            case "TRANSPOSE_CONV":
                return int(2 * math.prod(shapes[2]) * math.prod(shapes[1][:-1]))
            case "BATCH_MATMUL":
                return int(2 * math.prod(shapes[-1]) * shapes[0][-1])
        return int(max(map(math.prod, shapes), default=0))
