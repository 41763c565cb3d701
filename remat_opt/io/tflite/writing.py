"""A model with its operators in a plan's order, and TFLite Micro's offline memory plan.

That is the metadata "OfflineMemoryAllocation": 32-bit integers for the format's version, the number of
subgraphs and the number of offsets, and then an offset for each tensor of each subgraph.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from remat_opt.errors import OptionError
from remat_opt.io.program import MICRO_ALIGNMENT
from remat_opt.io.tflite.importer import MainGraph
from remat_opt.io.tflite.model import IDENTIFIER, load

_NAME = b"OfflineMemoryAllocation"
_AT_RUN_TIME = -1  # for a tensor that the interpreter places itself


class _AlignedBuffer:
    """The schema asks that weights be aligned, which the generated Python ignores."""

    def __init__(self, data: Any) -> None:
        self._buffer = schema.BufferT()
        self._buffer.data = data

    def Pack(self, builder: Any) -> Any:
        if self._buffer.data is not None:
            builder.Prep(MICRO_ALIGNMENT, len(self._buffer.data))
        return self._buffer.Pack(builder)


def with_offline_plan(data: bytes, order: Sequence[str], offsets: Mapping[str, int]) -> bytes:
    """`order` has each operation once, and `offsets` each node."""
    main = MainGraph(model := load(data))
    model.metadata = model.metadata or []
    if any(x.name == _NAME for x in model.metadata) and any(x.customCode for x in model.operatorCodes):
        raise OptionError(
            "The model already has a memory plan, and a custom operator that may rely on it, as one compiled "
            "for an NPU does. Use the model as it is, or plan the one that it was compiled from."
        )
    model.subgraphs[0].operators = [operator for operation in order for operator in main.runs[operation]]
    table = [_AT_RUN_TIME] * sum(len(graph.tensors or ()) for graph in model.subgraphs)
    for number, node in main.storage.items():
        table[number] = offsets[node]
    entry = schema.MetadataT()
    entry.name, entry.buffer = _NAME, len(model.buffers)
    model.metadata = [*(x for x in model.metadata if x.name != _NAME), entry]
    plan = np.array([0, len(model.subgraphs), len(table), *table], "<i4").view(np.uint8)
    model.buffers = [*(_AlignedBuffer(x.data) for x in model.buffers), _AlignedBuffer(plan)]
    builder = flatbuffers.Builder(len(data))
    builder.Finish(model.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())
