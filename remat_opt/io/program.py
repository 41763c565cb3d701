"""What a model's operations compute, which planning ignores and firmware needs.

A graph holds it as text in one attribute, so it survives every format that a graph is saved in.
"""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from remat_opt._support.files import PathLike
from remat_opt._support.reading import Unreadable, read_bytes
from remat_opt.core.graph import Graph, numbered
from remat_opt.errors import GraphError, OptionError

ATTRIBUTE = "remat_opt_program"
MAX_MODEL_BYTES = 2**31  # the limit of protobuf and of FlatBuffers
MICRO_ALIGNMENT = 16  # TFLite Micro rounds every buffer up to this

Home = Literal["arena", "weights", "fixed"]  # the last is RAM outside the arena
Attributes = dict[str, str | list[int] | list[float]]


class Value(NamedTuple):
    """A tensor as one operator sees it. `storage` names the tensor that owns its bytes."""

    name: str
    storage: str
    home: Home
    type: str
    shape: tuple[int, ...]
    size: int
    scales: tuple[float, ...] = ()
    zero_points: tuple[int, ...] = ()
    axis: int = 0  # along which there are several scales


class Call(NamedTuple):
    """Its arguments are positions in `Program.values`, or None for an optional one that is left out."""

    operator: str
    inputs: list[int | None]
    outputs: list[int | None]
    attributes: Attributes


class Source(NamedTuple):
    format: Literal["ONNX", "TFLite"]
    digest: str
    options: dict[str, Any]  # with which it was read
    opset: int = 0


class Program(NamedTuple):
    source: Source
    values: list[Value]
    calls: dict[str, Call]  # by operation
    inputs: list[int]
    outputs: list[int]
    version: Literal[1] = 1


def is_from_tflite(graph: Graph) -> bool:
    return str(graph.extra.get(ATTRIBUTE)).startswith('[["TFLite"')


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def program_of(graph: Graph) -> Program | None:
    """None unless the graph was read from a model."""
    if (text := graph.extra.get(ATTRIBUTE)) is None:
        return None
    from pydantic import TypeAdapter

    try:
        program = TypeAdapter(Program).validate_python(json.loads(text))
        if _describes(program, graph):
            return program
    except (ValueError, TypeError, LookupError):
        pass
    raise GraphError(
        f"The graph has been changed since it was read from its model, so its attribute {ATTRIBUTE!r} no "
        "longer says what it computes. Read the model again, and change only costs and the order."
    )


def _describes(program: Program, graph: Graph) -> bool:
    """Whether every argument has room, and is resident when it is used. Costs and the order are free."""
    indexed, values = numbered(graph), program.values

    def in_arena(numbers: list[int | None] | list[int]) -> set[int]:
        found = (values[number] for number in numbers if number is not None)
        return {indexed.position[x.storage] for x in found if x.home == "arena"}

    return (
        all(graph.nodes[indexed.position[x.storage]].cost_ram >= x.size for x in values if x.home == "arena")
        and len(program.calls) == len(graph.operations)
        and in_arena(program.outputs) <= set(indexed.inputs[-1])
        and all(
            in_arena(call.inputs) <= set(reads) and in_arena(call.outputs) <= set(results)
            for operation, reads, results in zip(graph.order, indexed.inputs, indexed.results, strict=False)
            for call in [program.calls[str(operation)]]
        )
    )


def read_source(source: Source, path: PathLike) -> bytes:
    """The model's bytes, if they are those from which the graph was read."""
    try:
        data = read_bytes(path, MAX_MODEL_BYTES)
    except Unreadable:
        data = b""
    if digest_of(data) != source.digest:
        raise OptionError(
            f"{Path(path)} is not the model from which the graph was read, or has changed since. Give that "
            "model (model=, --model), or plan this one."
        )
    return data
