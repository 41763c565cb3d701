"""Finding the blocks that an adaptive model would write again and again, such as a deep network's layers.

A block is an operation with the ancestors that only reruns need. Two are alike if their wiring, sizes and
costs are, and they play the same part at every point. One then stands for all, with counts in place of
binaries. The sum of any solution over the copies is a solution of that model, so its bound is true.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from remat_opt._support.clock import check_time
from remat_opt.core.graph import Ints
from remat_opt.core.problem import Problem
from remat_opt.core.tuning import LEAST_FOLDED_COPIES
from remat_opt.formulations.merged.focus import Scope


@dataclass
class Repeats:
    """For the first block of each kind: what each of its tensors and operations stands for, itself first."""

    tensors: dict[int, list[int]] = field(default_factory=dict)
    operations: dict[int, list[int]] = field(default_factory=dict)
    block_of: dict[int, int] = field(default_factory=dict)  # by operation, in every copy

    def thinned(self, scope: Scope, producer: list[int]) -> Scope:
        """Without the copies that another stands for."""

        def stays(v: int) -> bool:
            return v in self.operations or v not in self.block_of

        return Scope(
            [i for i in scope.tensors if stays(producer[i])],
            list(filter(stays, scope.reruns)),
            {i for i in scope.pinned if stays(producer[i])},
            list(filter(stays, scope.deepest)),
        )


def find_repeats(problem: Problem, scopes: Mapping[int, Scope]) -> Repeats:
    graph, count = problem.arrays, problem.operation_count
    tensor_traits: list[np.ndarray] = [graph.size, *problem.prices[1:], *problem.times[1:]]
    operation_traits: list[np.ndarray] = [problem.prices.compute, problem.times.compute]
    in_model, is_needed = np.zeros(len(graph.size), np.bool_), np.zeros(len(graph.size), np.bool_)
    for p, q in pairwise([*scopes, count + 1]):
        scope, part = scopes[p], np.zeros(len(graph.size), np.int64)
        part[scope.tensors] = 1
        start, stop = graph.input_start[np.minimum([p + 1, q], count)]
        part[graph.inputs[start:stop]] *= 2
        part[graph.output & (p < count < q) & (part == 1)] = 2
        part[list(scope.pinned)] = 3
        in_model |= part > 0
        is_needed |= part > 1
        tensor_traits.append(part)
        operation_traits.append(np.bincount(np.array(scope.reruns, np.int64), minlength=count))
    tensor_kind, operation_kind = _kinds(tensor_traits).tolist(), _kinds(operation_traits).tolist()

    by_shape: dict[tuple[object, ...], list[list[int]]] = {}
    operations = np.unique(graph.producer[in_model]).tolist()
    results, inputs = problem.results, problem.inputs
    for block in _blocks(problem, operations, (in_model & ~is_needed).tolist()):
        place = {i: k for k, i in enumerate(i for v in block for i in results[v])}
        shape = (
            (
                operation_kind[v],
                *(tensor_kind[i] for i in results[v]),
                tuple(place[i] for i in inputs[v] if i in place),
            )
            for v in block
        )
        by_shape.setdefault(tuple(shape), []).append(block)

    repeats = Repeats()
    for blocks in by_shape.values():
        if len(blocks) >= LEAST_FOLDED_COPIES:
            repeats.block_of.update((v, block[0]) for block in blocks for v in block)
            for copies in zip(*blocks, strict=True):
                repeats.operations[copies[0]] = list(copies)
                for tensors in zip(*(results[v] for v in copies), strict=True):
                    repeats.tensors[tensors[0]] = list(tensors)
    return repeats


def _kinds(traits: Iterable[np.ndarray]) -> Ints:
    """A number for each distinct combination."""
    kinds = np.zeros(1, np.int64)
    for trait in traits:
        check_time()
        values, codes = np.unique(trait, return_inverse=True)
        kinds = np.unique(kinds * len(values) + codes, return_inverse=True)[1]
    return kinds


def _blocks(problem: Problem, operations: list[int], joins: list[bool]) -> Iterable[list[int]]:
    """The groups of these operations that the tensors marked in `joins` connect, each in the given order."""
    leader = {v: v for v in operations}

    def find(v: int) -> int:
        while leader[v] != v:
            leader[v] = leader[leader[v]]
            v = leader[v]
        return v

    for v in operations:
        for i in problem.inputs[v]:
            if joins[i]:
                leader[find(problem.producer[i])] = find(v)
    check_time()
    blocks: dict[int, list[int]] = {}
    for v in operations:
        blocks.setdefault(find(v), []).append(v)
    return blocks.values()
