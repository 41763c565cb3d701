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
        self.stored_count = len(self.arrays.last_version)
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
    def last_version(self) -> list[int]:
        return self.arrays.last_version.tolist()

    @cached_property
    def home(self) -> Ints:
        """By tensor: the stored tensor of which it is a version, or -1."""
        home, next_version = np.full(len(self.ids), -1, np.int64), self.arrays.next_version
        home[: self.stored_count] = np.arange(self.stored_count)
        for tensor in np.flatnonzero(next_version >= 0).tolist():
            home[next_version[tensor]] = home[tensor]
        return home

    @cached_property
    def replaced(self) -> dict[int, list[int]]:
        """For each operation that updates tensors in place: their old versions."""
        replaced: dict[int, list[int]] = {}
        for tensor in np.flatnonzero(self.arrays.next_version >= 0).tolist():
            replaced.setdefault(self.producer[self.arrays.next_version[tensor]], []).append(tensor)
        return replaced

    @cached_property
    def rerun_before(self) -> Ints:
        """By operation: the first to update one of its inputs, which ends its reruns; or one past the end."""
        graph, never = self.arrays, self.operation_count + 1
        before = np.full(self.operation_count, never, np.int64)
        if self.replaced:
            updater = np.where(graph.next_version < 0, never, graph.producer[graph.next_version])
            np.minimum.at(before, self.readers, updater[graph.inputs])
        return before

    def written_for(self, tensor: int) -> int | None:
        """What must be paged out if a tensor is paged in: itself or, for a stored one, its last version."""
        if tensor >= self.stored_count:
            return tensor
        return None if self.last_version[tensor] == tensor else self.last_version[tensor]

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
