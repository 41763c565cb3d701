"""Cutting a program into segments that Inductor compiles, each measured to be within the budget.

Inductor moves operations to fuse them, which can keep tensors alive for longer than the plan does. Between
segments the plan's own tensors are resident, so one that takes too much is halved until it fits.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch

from remat_opt.core.schedule import Step
from remat_opt.torch.measuring import Meter
from remat_opt.torch.messages import logger, showing
from remat_opt.torch.private.operators import operator_of
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.tensors import Layout, storage_bytes, tensors_in
from remat_opt.torch.traced.costing import is_fusible
from remat_opt.torch.traced.inductor import Segment
from remat_opt.torch.traced.joint import has_effect, is_random
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.sizes import Values

SPARE = 0.02  # of its room, which a plan leaves so that few segments have to be halved


def fuse(program: Program, tensors: Sequence[torch.Tensor], values: Values) -> bool:
    """If the settings ask for it. Returns whether it still serves this call, as compiling assumes more."""
    lowered = program.lowered
    if lowered.settings.compile and not program.is_fused and all(map(is_plain, tensors)):
        with showing(f"compiling {lowered.graph.name}"), Meter(lowered.device) as meter:
            cutter = _Cutter(program, program.joint.sizes.as_traced(tensors), meter)
            forward = [*map(program.instruction, cutter.cut(program.passes[0]))]
            cutter.resident |= {node.name for node in program.joint.tangents.values()}
            backward = [*map(program.instruction, cutter.cut(program.passes[1]))]
        program.forward, program.backward, program.is_fused = forward, backward, True
    return program.joint.sizes.allow(values)


class _Cutter:
    def __init__(self, program: Program, tensors: Sequence[torch.Tensor], meter: Meter) -> None:
        self._program, self._lowered, self._meter, joint = program, program.lowered, meter, program.joint
        given = dict(zip(joint.inputs, tensors, strict=True)) | joint.constants
        self._given = {node.name: x for node, x in given.items()}
        self.resident: set[Any] = set()
        self._moving: set[Step] = set()

    def cut(self, steps: list[Step]) -> Iterator[Step]:
        for part in self._between_waits(steps):
            for can_compile, group in groupby(part, self._can_compile):
                yield from (self._fitted if can_compile else self._as_they_are)(list(group))

    def _between_waits(self, steps: list[Step]) -> Iterator[list[Step]]:
        """A segment can wait for a transfer only before it starts, so one starts where the plan waits."""
        start, lowered = 0, self._lowered
        for position, (action, name) in enumerate(steps if self._program.plan.channels else ()):
            sources = lowered.operations[str(name)].all_input_nodes if action == "compute" else ()
            awaited = {Step("page_in", x) for x in lowered.reads(sources)}
            awaited |= {Step("page_out", name)} if action == "free" else set()
            if action in ("page_out", "page_in"):
                self._moving.add(Step(action, name))
            elif awaited & self._moving:
                self._moving -= awaited
                yield steps[start:position]
                start = position
        yield steps[start:]

    def _can_compile(self, step: Step) -> bool:
        """Random and custom operations run as in eager, so that they draw the same numbers."""
        if step.action != "compute":
            return step.action == "free"
        node = self._lowered.operations[str(step.node)]
        values = tensors_in([x.meta.get("val") for x in (node, *node.all_input_nodes)])
        is_idle = is_random(node) and not operator_of(node.target).draws(node.args, node.kwargs)
        return (is_idle or not has_effect(node)) and not any(x.is_complex() for x in values)

    def _as_they_are(self, steps: list[Step]) -> list[Step]:
        for action, name in steps:
            if action == "free":
                self.resident.discard(name)
            elif action != "page_out":
                self.resident.update(self._lowered.results[str(name)] if action == "compute" else [name])
        return steps

    def _fitted(self, steps: list[Step]) -> list[Step]:
        program, graph, operations = self._program, self._lowered.graph, self._lowered.operations
        work = {i: operations[str(x.node)] for i, x in enumerate(steps) if x.action == "compute"}
        if len(work) < 2 or not any(map(is_fusible, work.values())):
            return self._as_they_are(steps)
        compiled, key = program.joint.compiled, tuple(steps)
        segment = compiled[key] = compiled.get(key) or Segment(program, steps)
        used = graph.fixed_ram + sum(graph.node(name).cost_ram for name in self.resident - {None})
        excess = used + self._added_by(segment) - (program.plan.budget or program.plan.peak_ram or 0)
        if excess <= 0:
            self._as_they_are(steps)
            name = f"<segment {len(program.numbers)}>"
            program.add(name, program.call_of(segment.kernel, [segment], {}), [*segment.outputs, name])
            return [Step("compute", name)]
        logger.info("Halving %d compiled operations, which took %d bytes too many", len(work), excess)
        # The arguments of a kernel that does not fuse are made in any case.
        later = list(work)[1:]
        cuts = [i for i in later[: len(later) * 7 // 8][len(later) // 8 :] if not is_fusible(work[i])]
        middle = min(cuts or later, key=lambda i: abs(i - later[len(later) // 2]))
        return self._fitted(steps[:middle]) + self._fitted(steps[middle:])

    def _added_by(self, segment: Segment) -> int:
        """The most that it allocates on top of what is resident before it, on made-up values."""
        size, layouts, made_up = self._program.joint.sizes.bound_to(self._lowered.values), {}, {}
        for name, x in segment.inputs.items():
            layout = Layout(x.dtype, tuple(map(size, x.shape)), tuple(map(size, x.stride())), 0, x.device)
            if name not in self._given or self._given[name].shape != layout.shape:
                layouts[name] = layout

        def run(integers: int) -> None:
            tensors = self._given | {name: layout.made_up(integers) for name, layout in layouts.items()}
            made_up.update({name: storage_bytes(tensors[name]) for name in layouts})
            arguments = segment.header(self._lowered.values, frozenset())
            arguments += map(tensors.get, segment.inputs)
            tensors = {name: x for name, x in tensors.items() if name not in segment.freed}
            segment.kernel(arguments)

        try:
            peak = self._meter.peak(partial(run, 0))
        except RuntimeError:  # zero is a safe index, and one a safe divisor
            peak = self._meter.peak(partial(run, 1))
        return peak - sum(made_up.values())
