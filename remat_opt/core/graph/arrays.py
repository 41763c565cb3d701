"""A graph as flat arrays, for Numba kernels."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from remat_opt.core.graph.node import Node

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]


class GraphArrays(NamedTuple):
    """Operations are numbered in the given order, and tensors in the order of their producers.

    A *run* makes tensors resident. With n operations, run v < n computes operation v, and run n + t
    pages tensor t in, like an operation with no inputs.
    """

    # by run
    input_start: Ints  # run r reads inputs[input_start[r] : input_start[r + 1]]
    inputs: Ints
    result_start: Ints  # run r makes the tensors result_start[r] up to, not including, result_stop[r]
    result_stop: Ints
    workspace: Ints
    # by operation
    recomputable: Bools
    # by tensor
    size: Ints
    producer: Ints
    output: Bools
    last_read: Ints  # in the given order: n for an output, and the producer for a tensor nothing reads


def flatten(nodes: Sequence[Node], inputs: Sequence[Sequence[int]]) -> GraphArrays:
    """From nodes in tensor order, and the tensors that each operation reads."""
    is_operation = np.array([node.produced_by is None for node in nodes])
    tensors = np.arange(len(nodes), dtype=np.int64)
    starts = tensors[is_operation]
    producer = np.cumsum(is_operation, dtype=np.int64) - 1
    counts = np.array([len(read) for read in inputs] + [0] * len(nodes), np.int64)
    flat_inputs = np.fromiter(chain.from_iterable(inputs), np.int64)
    output = np.array([node.output for node in nodes])
    last_read = np.where(output, len(inputs), producer)
    np.maximum.at(last_read, flat_inputs, np.repeat(np.arange(len(counts)), counts))
    return GraphArrays(
        input_start=np.append(0, np.cumsum(counts)),
        inputs=flat_inputs,
        result_start=np.concatenate([starts, tensors]),
        result_stop=np.concatenate([starts[1:], [len(nodes)], tensors + 1]),
        workspace=np.array([nodes[start].workspace for start in starts] + [0] * len(nodes), np.int64),
        recomputable=np.logical_and.reduceat(np.array([node.recomputable for node in nodes]), starts),
        size=np.array([node.cost_ram for node in nodes], np.int64),
        producer=producer,
        output=output,
        last_read=last_read,
    )


def unplanned_ram(graph: GraphArrays, size: Ints, workspace: Ints) -> Ints:
    """By operation, with these sizes, in the given order with nothing recomputed."""
    count = len(graph.recomputable)
    change = np.zeros(count + 2, np.int64)
    np.add.at(change, graph.producer, size)
    np.subtract.at(change, graph.last_read + 1, size)
    return np.cumsum(change[:count]) + workspace[:count]
