"""Reading an ONNX file without its external data, and refusing what no static graph describes."""

import graphlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

from remat_opt._support.files import PathLike
from remat_opt._support.reading import read_bytes, require_node_count
from remat_opt.errors import GraphError
from remat_opt.io.onnx.model import Model, Operation, Tensor, bits_of
from remat_opt.io.onnx.runtime_operators import is_runtime_operator
from remat_opt.io.program import MAX_MODEL_BYTES, digest_of

CUT_REMEDY = "cut the model there with onnx.utils.extract_model"


def load(path: PathLike) -> Model:
    proto, digest = _read(path)
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    initializers = {name: _tensor(name, x.data_type, x.dims) for name, x in stored.items()}
    for sparse in proto.graph.sparse_initializer:  # runtimes make them dense
        initializers[sparse.values.name] = _tensor(sparse.values.name, sparse.values.data_type, sparse.dims)
    opsets = _mark_opsets(proto)
    graph = (_inlined(proto) if proto.functions else proto).graph
    require_node_count(len(graph.node))
    for node in graph.node:
        node.domain = _domain(node.domain)
    model = Model(
        operations=[Operation(node, opsets[int(node.doc_string)]) for node in graph.node],
        inputs={value.name: value.type for value in graph.input if value.name not in initializers},
        outputs=[value.name for value in graph.output],
        initializers=initializers,
        stored=stored,
        opset=opsets[0].get("", 0),
        folder=Path(path).parent,
        digest=digest,
    )
    _require_known_operators(model)
    _require_dataflow(model)
    return model


def external_files(path: PathLike) -> set[Path]:
    """The files in which the model keeps the data of its tensors."""
    return {Path(path).parent / location for location in _locations(_read(path)[0])}


def _locations(message: Any) -> Iterator[str]:
    """Tensors also lie in attributes, functions and subgraphs, so every message is searched."""
    if isinstance(message, onnx.TensorProto):
        yield from (os.fsdecode(entry.value) for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(inner)


def _read(path: PathLike) -> tuple[Any, str]:
    data = read_bytes(path, MAX_MODEL_BYTES, "Save the weights as external data.")
    if not data:
        raise GraphError("It is empty. Export it again.")
    if data.startswith(b"version https://git-lfs"):
        raise GraphError("It is a Git LFS pointer, not the model. Run git lfs pull.")
    try:
        proto = onnx.load_model_from_string(data)
    except Exception:  # protobuf's back ends raise different types
        proto = None
    if proto is None or not (proto.HasField("graph") and proto.opset_import and _has_text_names(proto)):
        raise GraphError("It is not an ONNX model, or is cut short or damaged. Export it again.")
    return proto, digest_of(data)


def _has_text_names(proto: Any) -> bool:
    """Protobuf hands over a name that is not UTF-8 as bytes."""
    nodes = [node for owner in (proto.graph, *proto.functions) for node in owner.node]
    names = [
        name for node in nodes for name in (node.name, node.op_type, node.domain, *node.input, *node.output)
    ]
    names += [opset.domain for owner in (proto, *proto.functions) for opset in owner.opset_import]
    for value in proto.graph.input:
        names += [value.name, *(axis.dim_param for axis in value.type.tensor_type.shape.dim)]
    return all(isinstance(name, str) for name in names)


def _mark_opsets(proto: Any) -> list[dict[str, int]]:
    """Those of the graph and of each function, whose number each node takes along when it is inlined.

    The inliner wants one version, and can convert a function to it only where all the types are stated.
    """
    owners = [(proto, proto.graph), *((function, function) for function in proto.functions)]
    opsets = [{_domain(x.domain): x.version for x in owner.opset_import} for owner, _ in owners]
    shared = {domain: version for own in reversed(opsets) for domain, version in own.items()}
    for number, (owner, body) in enumerate(owners):
        for node in body.node:
            node.doc_string = str(number)
        for opset in owner.opset_import:
            opset.version = shared[_domain(opset.domain)]
    return [shared | own for own in opsets]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _tensor(name: str, element: int, shape: Any) -> Tensor:
    if bits_of(element) is None or min(shape, default=0) < 0:
        raise GraphError(
            f"The initializer {name!r} has no known size: it holds strings, is damaged, or has a type that "
            f"onnx {onnx.__version__} lacks. Export the numeric part of the model, or upgrade onnx."
        )
    return Tensor(element, tuple(shape))


def _inlined(proto: Any) -> Any:
    calls = {(f.domain, f.name): [(node.domain, node.op_type) for node in f.node] for f in proto.functions}
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as cycle:
        raise GraphError(f"The function {cycle.args[1][0][1]!r} calls itself. Unroll it.") from None
    del proto.graph.initializer[:]  # the inliner would copy them several times
    try:
        return onnx.inliner.inline_local_functions(proto)
    except Exception as cause:  # the C++ library raises several unrelated types
        raise GraphError(f"Its functions cannot be inlined ({cause}). Export it without functions.") from None


def _require_known_operators(model: Model) -> None:
    if model.opset > onnx.defs.onnx_opset_version():
        raise GraphError(
            f"It uses opset {model.opset}, and onnx {onnx.__version__} knows up to "
            f"{onnx.defs.onnx_opset_version()}. Upgrade onnx, or export with an older opset."
        )
    for operation in model.operations:
        domain = operation.proto.domain
        if any(x.HasField("g") or x.graphs for x in operation.proto.attribute):
            raise GraphError(
                f"Node {operation} is control flow, so what runs depends on the data. Export the model with "
                "one branch taken and its loops unrolled, or with fixed shapes if it tests a shape."
            )
        if is_runtime_operator(operation):
            continue
        try:
            operation.schema()
        except (KeyError, TypeError, onnx.defs.SchemaError):
            where = f"the domain {domain!r}" if domain else f"opset {operation.opsets.get('')}"
            raise GraphError(
                f"Node {operation} is in {where}, where onnx {onnx.__version__} has no such operator, so its "
                "memory is unknown. Export with standard operators. If a runtime's optimiser or "
                "quantiser added this one, have it leave that node alone."
            ) from None


def _require_dataflow(model: Model) -> None:
    made = {*model.inputs, *model.initializers}
    for operation in model.operations:
        if missing := [name for name in operation.reads if name not in made]:
            raise GraphError(
                f"Node {operation} reads {missing[0]!r}, which no earlier node makes. Sort the nodes "
                "topologically, or export the model again."
            )
        for name in operation.results:
            if name in made:
                raise GraphError(f"Node {operation} makes {name!r} a second time. Give each its own name.")
            made.add(name)
    if missing := [name for name in model.outputs if name not in made]:
        raise GraphError(f"No node makes the output {missing[0]!r}. Export the model again.")
