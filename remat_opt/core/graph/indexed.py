"""A graph with its operations and tensors as numbers, which is how algorithms see it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from remat_opt.core.graph.arrays import Ints, flatten, unplanned_ram
from remat_opt.core.graph.node import Node


class IndexedGraph:
    """Operations are numbered in the given order, and tensors in the order of their producers.

    Lists by operation have one more entry, for the end, which reads the outputs and makes nothing.
    """

    def __init__(self, nodes: Sequence[Node], reads: tuple[tuple[int, ...], ...]) -> None:
        self.ids = tuple(node.id for node in nodes)
        self.position = {node: tensor for tensor, node in enumerate(self.ids)}
        self.operation_count = len(reads)
        self.arrays = flatten(nodes, reads)
        self.inputs = (*reads, tuple(np.flatnonzero(self.arrays.output).tolist()))

    @cached_property
    def results(self) -> list[range]:
        count = self.operation_count
        starts, stops = self.arrays.result_start[:count].tolist(), self.arrays.result_stop[:count].tolist()
        return [*map(range, starts, stops), range(0)]

    @cached_property
    def producer(self) -> list[int]:
        return self.arrays.producer.tolist()

    @cached_property
    def size(self) -> list[int]:
        return self.arrays.size.tolist()

    @cached_property
    def workspace(self) -> list[int]:
        return [*self.arrays.workspace[: self.operation_count].tolist(), 0]

    @cached_property
    def readers(self) -> Ints:
        """The operation that makes each read in `arrays.inputs`."""
        count = self.operation_count
        return np.repeat(np.arange(count), np.diff(self.arrays.input_start[: count + 1]))

    @cached_property
    def readers_of(self) -> list[list[int]]:
        """By tensor: the operations that read it, in order, and the end if it is an output."""
        readers: list[list[int]] = [[] for _ in self.ids]
        for operation, tensors in enumerate(self.inputs):
            for tensor in tensors:
                readers[tensor].append(operation)
        return readers

    @cached_property
    def footprints(self) -> Ints:
        """The bytes that each operation, and the end, cannot do without: inputs, results and workspace."""
        graph = self.arrays
        needs = np.append(graph.workspace[: self.operation_count], graph.size[graph.output].sum())
        np.add.at(needs, graph.producer, graph.size)
        np.add.at(needs, self.readers, graph.size[graph.inputs])
        return needs

    @cached_property
    def unplanned_ram(self) -> Ints:
        """Activation bytes while each operation runs, in the given order with nothing recomputed."""
        return unplanned_ram(self.arrays, self.arrays.size, self.arrays.workspace)

    @property
    def least_ram(self) -> int:
        """The activation bytes below which no schedule peaks."""
        return int(self.footprints.max())

    def page_in(self, tensor: int) -> int:
        """The run that pages a tensor in."""
        return self.operation_count + tensor

    def paged_tensor(self, run: int) -> int | None:
        """The tensor that a run pages in, or None if it computes."""
        return run - self.operation_count if run >= self.operation_count else None
