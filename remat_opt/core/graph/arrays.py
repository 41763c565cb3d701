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

    The s stored tensors are the first tensors, and each has an operation of its number that runs once and
    costs nothing. Every sequence of runs opens with those s, and a schedule leaves them out. Their results
    take no new bytes, nor does one that updates a tensor in place, so `workspace` is lower by their sizes.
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
    last_read: Ints  # in the given order: n for an output or a last version, and the producer if never
    next_version: Ints  # the tensor that is written over it, or -1
    # by stored tensor
    last_version: Ints  # itself, if nothing updates it


def flatten(nodes: Sequence[Node], inputs: Sequence[Sequence[int]]) -> GraphArrays:
    """From nodes in tensor order, and the tensors that each operation reads."""
    is_operation = np.array([node.produced_by is None for node in nodes])
    tensors = np.arange(len(nodes), dtype=np.int64)
    starts = tensors[is_operation]
    producer = np.cumsum(is_operation, dtype=np.int64) - 1
    counts = np.array([len(read) for read in inputs] + [0] * len(nodes), np.int64)
    flat_inputs = np.fromiter(chain.from_iterable(inputs), np.int64)
    output = np.array([node.output for node in nodes])
    size = np.array([node.cost_ram for node in nodes], np.int64)
    next_version, last_version = _versions(nodes)
    in_place = np.array([node.stored or node.updates is not None for node in nodes])
    workspace = np.array([nodes[start].workspace for start in starts] + [0] * len(nodes), np.int64)
    np.subtract.at(workspace, producer[in_place], size[in_place])
    recomputable = np.array([node.recomputable for node in nodes]) & ~in_place
    last_read = np.where(output, len(inputs), producer)
    last_read[last_version] = len(inputs)
    np.maximum.at(last_read, flat_inputs, np.repeat(np.arange(len(counts)), counts))
    return GraphArrays(
        input_start=np.append(0, np.cumsum(counts)),
        inputs=flat_inputs,
        result_start=np.concatenate([starts, tensors]),
        result_stop=np.concatenate([starts[1:], [len(nodes)], tensors + 1]),
        workspace=workspace,
        recomputable=np.logical_and.reduceat(recomputable, starts),
        size=size,
        producer=producer,
        output=output,
        last_read=last_read,
        next_version=next_version,
        last_version=last_version,
    )


def _versions(nodes: Sequence[Node]) -> tuple[Ints, Ints]:
    next_version = np.full(len(nodes), -1, np.int64)
    last_version = np.arange(sum(node.stored for node in nodes), dtype=np.int64)
    home = {nodes[tensor].id: tensor for tensor in range(len(last_version))}
    for tensor, node in enumerate(nodes if home else ()):
        if node.updates is not None:
            first = home[node.id] = home[node.updates]
            next_version[last_version[first]] = tensor
            last_version[first] = tensor
    return next_version, last_version


def unplanned_ram(graph: GraphArrays, size: Ints, workspace: Ints) -> Ints:
    """By operation, with these sizes, in the given order with nothing recomputed."""
    count = len(graph.recomputable)
    change = np.zeros(count + 2, np.int64)
    np.add.at(change, graph.producer, size)
    np.subtract.at(change, graph.last_read + 1, size)
    return np.cumsum(change[:count]) + workspace[:count]
