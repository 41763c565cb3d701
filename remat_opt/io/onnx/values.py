"""Computing, on demand, the few values that shapes depend on."""

from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from remat_opt.io.onnx.model import Model, Operation, Tensors
from remat_opt.io.onnx.operators import RANDOM, SHAPE_READERS

_MAX_COUNT = 2**22  # elements; a shape hardly depends on more


class Unknown(Exception):
    """Why a value cannot be known before the model runs, in words that follow "depends on"."""


class Absent(Unknown):
    """The value is in an external file that cannot be read."""


class Values:
    """The values that follow from constants and shapes. `tensors` fills as inference goes on."""

    def __init__(self, model: Model, tensors: Tensors) -> None:
        self._model, self._tensors = model, tensors
        self._makers = {name: operation for operation in model.operations for name in operation.results}
        self._known: dict[str, np.ndarray] = {}
        self._causes = {name: f"the data in the input {name!r}" for name in model.inputs}
        for operation in model.operations:
            causes = [self._causes[name] for name in operation.reads if name in self._causes]
            if operation.kind in RANDOM:
                causes.append(f"the random numbers of node {operation}")
            if causes and operation.kind not in SHAPE_READERS:
                self._causes |= dict.fromkeys(operation.results, causes[0])

    def is_constant(self, name: str) -> bool:
        return name not in self._causes

    def as_bytes(self, name: str) -> bytes:
        """Little-endian, with elements of under a byte packed."""
        value = self._load(name, self._model.stored[name]) if name in self._model.stored else self.of(name)
        return bytes(numpy_helper.from_array(value).raw_data)

    def of(self, wanted: str) -> np.ndarray:
        if wanted in self._causes:
            raise Unknown(self._causes[wanted])
        pending = [wanted]
        while pending:
            name = pending.pop()
            if name in self._known:
                continue
            if name in self._tensors and self._tensors[name].count > _MAX_COUNT:
                raise Unknown(f"{name!r}, which is too large to compute here")
            maker = self._makers.get(name)
            if maker is None:
                self._known[name] = self._load(name, self._model.stored.get(name))
            elif maker.kind in SHAPE_READERS:
                self._known[name] = self._measure(maker)
            elif maker.kind == "Constant" and maker.attribute("value") is not None:
                self._known[name] = self._load(name, maker.attribute("value"))
            elif missing := [read for read in maker.reads if read not in self._known]:
                pending += [name, *missing]
            else:
                self._known.update(self._run(maker))
        return self._known[wanted]

    def _load(self, name: str, proto: Any) -> np.ndarray:
        try:
            return numpy_helper.to_array(proto, str(self._model.folder))
        except Exception:  # the library raises several unrelated types
            for entry in getattr(proto, "external_data", ()):
                if entry.key == "location":
                    raise Absent(f"{name!r}, which cannot be read from the file {entry.value!r}") from None
            raise Unknown(f"{name!r}, whose data is sparse or damaged") from None

    def _measure(self, operation: Operation) -> np.ndarray:
        tensor = self._tensors[operation.inputs[0]]
        axes = slice(operation.attribute("start"), operation.attribute("end"))
        return np.array(tensor.count if operation.kind == "Size" else tensor.shape[axes], np.int64)

    def _run(self, operation: Operation) -> dict[str, np.ndarray]:
        from onnx.reference import ReferenceEvaluator  # slow to import, and many models never need it

        untyped = onnx.helper.make_empty_tensor_value_info
        feeds = {name: self._known[name] for name in operation.reads}
        # Given a bare node, the evaluator would ignore the model's opset.
        graph = onnx.helper.make_graph(
            [operation.proto], "node", [*map(untyped, feeds)], [*map(untyped, operation.results)]
        )
        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, opsets=operation.opsets).run(None, feeds)
            return dict(zip(operation.results, map(np.asarray, results), strict=True))
        except Exception as cause:  # its operators raise whatever NumPy does
            raise Unknown(f"node {operation}, which onnx cannot compute ({cause!s:.200})") from None
