"""What a fractional solution implies at the moments, and over the spans, that its model does not look at."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from remat_opt._support.clock import check_time
from remat_opt.core.graph import Floats, Ints
from remat_opt.formulations.merged.model import MergedModel


class Demand(NamedTuple):
    """By operation, for those in demand, and then by span."""

    operations: Ints
    needed: Floats  # how much of a rerun the span's reads take
    lacking: Floats  # the cost of what the solution's R, summed over the span, leaves out


class Fractions:
    """The solved values as arrays, by tensor or operation and then by stage, with one more for the end."""

    def __init__(self, m: MergedModel) -> None:
        self.m, self.problem, stages = m, m.problem, len(m.points)
        self.ends = np.array([*m.points, m.problem.operation_count + 1])
        stage_of = {p: stage for stage, p in enumerate(m.points)}
        self.resident = np.zeros((len(m.size), stages + 1), np.float32)
        self.at_hand = np.ones_like(self.resident)  # what is out of scope is too
        self.rerun = np.zeros((m.problem.operation_count + 1, stages), np.float32)
        for (p, i), variable in m.S.items():
            self.resident[i, stage_of[p]] = self.at_hand[i, stage_of[p]] = variable.value or 0
        for (p, v), variable in m.R.items():
            self.rerun[v, stage_of[p]] = variable.value or 0

    def ram_at(self, moments: Ints) -> Floats:
        """At these first runs, in the model's units, with every rerun as late as it can be."""
        m, inputs, zero = self.m, self.problem.inputs, np.zeros(len(moments), np.float32)
        stage = np.searchsorted(m.points, moments) - 1
        start, stop = np.append(-1, m.points)[stage + 1], self.ends[stage + 1]
        # How much of each tensor is read in the stage up to the moment, and from the moment on.
        before, after = (defaultdict[int, np.ndarray](lambda: zero) for _ in range(2))
        ram = np.array(m.workspace)[moments]
        for v in reversed(range(len(inputs))):
            check_time()
            early = late = zero
            for i in self.problem.results[v]:
                at_start = np.where(v > start, 1, self.at_hand[i, stage])
                made = np.maximum(before.pop(i, zero), at_start)
                wanted = np.maximum(after.pop(i, zero), self.resident[i, stage + 1])
                early, late = np.maximum(early, made - at_start), np.maximum(late, wanted - made)
                ram += m.size[i] * (np.minimum(made, wanted) * (v < moments) + (v == moments))
            early = np.maximum(early, (start < v) & (v <= moments))
            late = np.maximum(late, (moments <= v) & (v <= stop))
            for i in inputs[v]:
                before[i], after[i] = np.maximum(before[i], early), np.maximum(after[i], late)
        return ram

    def demand_in(self, firsts: Ints, lasts: Ints) -> Demand:
        """For spans from one point up to another, which are given by their numbers."""
        inputs, costs, zero = (
            self.problem.inputs,
            self.m.scale.compute_costs,
            np.zeros(len(firsts), np.float32),
        )
        start, stop = self.ends[firsts], self.ends[lasts]
        read = defaultdict[int, np.ndarray](lambda: zero)
        operations, needed, lacking = [], [], []
        for v in reversed(range(len(inputs))):
            check_time()
            need = zero
            for i in self.problem.results[v]:
                wanted = np.maximum(read.pop(i, zero), self.resident[i, lasts])
                need = np.maximum(need, wanted - self.at_hand[i, firsts])
            if need.any():
                so_far = np.append(0, self.rerun[v].cumsum())
                operations.append(v)
                needed.append(need)
                lacking.append(costs[v] * np.maximum(need - (so_far[lasts] - so_far[firsts]), 0))
            need = np.maximum(need, (start < v) & (v <= stop))
            for i in inputs[v]:
                read[i] = np.maximum(read[i], need)
        shape = (len(operations), len(firsts))
        return Demand(np.array(operations, np.int64), np.reshape(needed, shape), np.reshape(lacking, shape))
