"""A run that can give up its tensors to another, and make them again for its backward pass."""

from collections.abc import Callable, Sequence

import torch

from remat_opt.torch.generators import Seeds
from remat_opt.torch.traced.function import Unchanged
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.run import Run
from remat_opt.torch.traced.sizes import Values


class YieldingRun(Run):
    """`make_room` is called before the backward pass. It names a program if the run has given up."""

    def __init__(self, program: Program, values: Values, make_room: Callable[[], Program | None]) -> None:
        super().__init__(program, values)
        self._make_room = make_room
        self._start = Seeds(program.device, everything=True)
        self._old: dict[int, torch.Tensor] = {}  # the inputs that the call changes, as they were
        self._inputs = Unchanged([])
        self.has_given_up = self.is_finished = False

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        self._old = {position: inputs[position].clone() for position in self.program.joint.updates}
        self._inputs = Unchanged([x for position, x in enumerate(inputs) if position not in self._old])
        return super().forward(inputs)

    def give_up(self) -> None:
        has_generator = any(isinstance(x, torch.Generator) for x in self.program.joint.constants.values())
        if not (has_generator or self._inputs.have_moved):
            self.has_given_up = True
            self.clear()

    def begin_backward(self) -> None:
        if (program := self._make_room()) is not None:
            self._inputs.require_unmoved()
            self.program, self.has_given_up, self.absent = program, False, frozenset()
            inputs = [self.given[node] for node in program.joint.inputs]
            with self._start.replayed():
                super().forward([self._old[i].clone() if i in self._old else x for i, x in enumerate(inputs)])

    def finish(self) -> None:
        super().finish()
        self._old, self._inputs, self.is_finished = {}, Unchanged([]), True
