"""Cutting a program into segments that Inductor compiles, each measured to be within the budget.

Inductor moves operations to fuse them, which can keep tensors alive for longer than the plan does. Between
segments the plan's own tensors are resident, so one that takes too much is halved until it fits.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import fx

from remat_opt.core.schedule import Step
from remat_opt.torch.measuring import Meter
from remat_opt.torch.planning.solving import logger, showing
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.tensors import Layout, storage_bytes, tensors_in
from remat_opt.torch.traced.capture import draws, has_effect, is_random
from remat_opt.torch.traced.costing import is_fusible
from remat_opt.torch.traced.inductor import compile_steps
from remat_opt.torch.traced.program import Program, Segment

SPARE = 0.02  # of its room, which a plan leaves so that few segments have to be halved


def fuse(program: Program, tensors: Sequence[torch.Tensor]) -> None:
    """`tensors` are those of a call that the program is about to run."""
    if program.is_fused or not all(map(is_plain, tensors)):
        return
    with showing(f"compiling {program.lowered.graph.name}"), Meter(program.device) as meter:
        cutter = _Cutter(program, program.joint.sizes.as_traced(tensors), meter)
        forward = list(cutter.cut(program.passes[0]))
        cutter.resident |= {node.name for node in program.joint.tangents.values()}
        program.forward, program.backward = map(
            program.instructions, (forward, list(cutter.cut(program.passes[1])))
        )
    program.is_fused = True


class _Cutter:
    def __init__(self, program: Program, tensors: Sequence[torch.Tensor], meter: Meter) -> None:
        self._program, self._lowered, self._meter = program, program.lowered, meter
        self._given = dict(zip(program.joint.inputs, tensors, strict=True)) | program.joint.constants
        self._size = program.joint.sizes.bound_to(program.values)
        self.resident: set[Any] = set()
        self._leaving: set[Any] = set()
        self._arriving: set[Any] = set()
        self._reads: defaultdict[Any, list[Any]] = defaultdict(list)
        for tensor, reader in self._lowered.graph.edges:
            self._reads[reader].append(tensor)

    def cut(self, steps: list[Step]) -> Iterator[Step | Segment]:
        for part in self._between_waits(steps):
            for can_compile, group in groupby(part, self._can_compile):
                yield from (self._fitted if can_compile else self._as_they_are)(list(group))

    def _between_waits(self, steps: list[Step]) -> Iterator[list[Step]]:
        """A segment can wait for a transfer only before it starts, so one starts where the plan waits."""
        start = 0
        for position, (action, name) in enumerate(steps if self._program.plan.channels else ()):
            if action in ("page_out", "page_in"):
                (self._leaving if action == "page_out" else self._arriving).add(name)
                continue
            pending = self._leaving if action == "free" else self._arriving
            awaited = pending.intersection([name] if action == "free" else self._reads[name])
            if awaited:
                pending -= awaited
                yield steps[start:position]
                start = position
        yield steps[start:]

    def _can_compile(self, step: Step) -> bool:
        """Random and custom operations run as in eager, so that they draw the same numbers."""
        if step.action != "compute":
            return step.action == "free"
        node = self._lowered.operations[str(step.node)]
        values = tensors_in([x.meta.get("val") for x in (node, *node.all_input_nodes)])
        is_pure = not has_effect(node) or (is_random(node) and not draws(node))
        return is_pure and not any(x.is_complex() for x in values)

    def _as_they_are(self, steps: list[Step]) -> list[Step]:
        for action, name in steps:
            if action == "compute":
                self.resident.update(filter(None, self._lowered.results[str(name)]))
            elif action == "page_in":
                self.resident.add(name)
            elif action == "free":
                self.resident.discard(name)
        return steps

    def _fitted(self, steps: list[Step]) -> Iterator[Step | Segment]:
        work = {
            i: self._lowered.operations[str(s.node)] for i, s in enumerate(steps) if s.action == "compute"
        }
        if len(work) < 2 or not any(map(is_fusible, work.values())):
            yield from self._as_they_are(steps)
            return
        compiled, key = self._program.joint.compiled, tuple(steps)
        segment = compiled[key] = compiled.get(key) or compile_steps(self._program, steps)
        excess = self._added_by(segment) - self._room
        if excess <= 0:
            self._as_they_are(steps)
            yield segment
            return
        logger.info("Halving %d compiled operations, which took %d bytes too many", len(work), excess)
        # The arguments of a kernel that does not fuse are made in any case.
        later = list(work)[1:]
        cuts = [i for i in later[: len(later) * 7 // 8][len(later) // 8 :] if not is_fusible(work[i])]
        middle = min(cuts or later, key=lambda i: abs(i - later[len(later) // 2]))
        yield from self._fitted(steps[:middle])
        yield from self._fitted(steps[middle:])

    @property
    def _room(self) -> int:
        graph, plan = self._lowered.graph, self._program.plan
        used = graph.fixed_ram + sum(graph.node(name).cost_ram for name in self.resident)
        return (plan.budget or plan.peak_ram or 0) - used

    def _added_by(self, segment: Segment) -> int:
        """The most that it allocates on top of what is resident before it, on made-up values."""
        lent = {node: x for node in segment.inputs if (x := self._real(node)) is not None}
        made_up = dict[fx.Node, int]()

        def run(integers: int) -> None:
            tensors = {x: self._layout(x).made_up(integers) for x in segment.inputs if x not in lent}
            made_up.update((node, storage_bytes(x)) for node, x in tensors.items())
            arguments: list[Any] = [self._program.values[symbol] for symbol in segment.symbols]
            arguments += [torch.tensor(False, device=self._program.device) for _ in segment.flags]
            arguments += [(tensors | lent)[node] for node in segment.inputs]
            tensors = {x: y for x, y in tensors.items() if self._lowered.owned.get(x) not in segment.freed}
            segment.kernel(arguments)

        try:
            peak = self._meter.peak(partial(run, 0))
        except RuntimeError:  # zero is a safe index, and one a safe divisor
            peak = self._meter.peak(partial(run, 1))
        return peak - sum(made_up.values())

    def _real(self, node: fx.Node) -> torch.Tensor | None:
        x = self._given.get(node)
        return x if x is not None and x.shape == self._layout(node).shape else None

    def _layout(self, node: fx.Node) -> Layout:
        x = node.meta["val"]
        return Layout(
            x.dtype, tuple(map(self._size, x.shape)), tuple(map(self._size, x.stride())), 0, x.device
        )
