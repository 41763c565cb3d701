"""Compiling consecutive steps of a program with Inductor."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

from remat_opt.core.schedule import Step
from remat_opt.errors import OptionError
from remat_opt.torch.conditions import neutral
from remat_opt.torch.private.compilers import inductor_kernel
from remat_opt.torch.private.tracing import FakeTensorMode, formula_of
from remat_opt.torch.runtime.slots import Argument
from remat_opt.torch.tensors import flat
from remat_opt.torch.traced.capture import TRACING_LOCK
from remat_opt.torch.traced.program import Program, evaluate
from remat_opt.torch.traced.sizes import Binding


class Segment(Argument):
    """Steps that compute and free, and draw no random numbers. It builds its kernel's one argument."""

    def __init__(self, program: Program, steps: Sequence[Step]) -> None:
        self._lowered, self._sizes = program.lowered, program.joint.sizes
        self._symbols = [i for i, x in enumerate(self._sizes.symbols) if x.node.expr is formula_of(x)]
        self.inputs: dict[str, torch.Tensor] = {}  # as they were traced
        self.outputs: dict[str, None] = {}
        self.freed: list[str] = []  # of the tensors that were resident before
        self._masked: dict[str, frozenset[int]] = {}  # by operation: the results whose absence clears it
        for action, name in ((action, str(name)) for action, name in steps):
            if action == "free":
                self.freed += [] if name in self.outputs else [name]
                self.outputs.pop(name, None)
                continue
            node = self._lowered.operations[name]
            roots = program.roots(node.all_input_nodes)
            self.inputs |= {x.name: x.like for x in roots if x.name not in self.outputs}
            self.outputs |= dict.fromkeys(filter(None, self._lowered.results[name]))
            self._masked |= {name: program.joint.feeds[node]} if _meets_others(node, program) else {}
        self._flags = list(dict.fromkeys(self._masked.values()))
        work = [str(name) for action, name in steps if action == "compute"]
        plain = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        try:
            with TRACING_LOCK, neutral():
                mode = self._sizes.mode if self._sizes.symbols else plain
                self.kernel = inductor_kernel(lambda *x: self._replay(program, work, x), self._examples, mode)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise OptionError(f"Inductor cannot compile this step ({cause}). Leave compile out.") from error

    def _examples(self) -> list[Any]:
        flags = [torch.empty((), dtype=torch.bool, device=self._lowered.device) for _ in self._flags]
        likes = self.inputs.values()
        blanks = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in likes]
        return [*(self._sizes.symbols[i] for i in self._symbols), *flags, *blanks]

    def _replay(self, program: Program, names: list[str], arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The operations as a pure function. A rerun is written out again."""
        given = dict(zip([*self._symbols, *self._flags, *self.inputs], arguments, strict=True))
        size = self._sizes.bound_to([*map(given.get, range(len(self._sizes.symbols)))])
        scope = SimpleNamespace(tensor=given.get, size=size, repeats_layouts=False)
        for name in names:
            made = flat(evaluate(program.calls[program.numbers[name]], scope))
            traced = flat(self._lowered.operations[name].meta["val"])
            for tensor, x, like in zip(self._lowered.results[name], made, traced, strict=True):
                if tensor is not None:
                    is_masked = name in self._masked and x.is_floating_point()
                    x = x.masked_fill(given[self._masked[name]], 0) if is_masked else x
                    given[tensor] = _laid_out(x, like, size)
        return tuple(given[name] for name in self.outputs)

    def header(self, values: Any, absent: frozenset[int]) -> list[Any]:
        """What comes before the inputs."""
        flags = (torch.tensor(flag <= absent, device=self._lowered.device) for flag in self._flags)
        return [*(values[i] for i in self._symbols), *flags]

    def build(self, run: Any) -> list[Any]:
        """The kernel empties this list, and so frees each tensor that nothing else holds."""
        inputs = [_as_traced(run.tensor(name), like, run.size) for name, like in self.inputs.items()]
        for name in self.freed:
            run.slots[name].arrival = None
            run.table.drop(run.slots[name])
        return self.header(run.values, run.absent) + inputs


def _meets_others(node: fx.Node, program: Program) -> bool:
    """Whether it is a gradient that is added to another result's, which it must not spoil when absent."""
    feeds, operations = program.joint.feeds, program.lowered.operations
    users = [user for user in node.users if node in feeds and user.op != "output"]
    views = (user for user in users if user.name not in operations)
    return any(feeds[x] != feeds[node] for x in users) or any(_meets_others(x, program) for x in views)


def _as_traced(x: torch.Tensor, like: torch.Tensor, size: Binding) -> torch.Tensor:
    """Compiled code is for one layout, and a kernel outside it may choose another than its fake one."""
    strides = tuple(map(size, like.stride()))
    is_alike = all(n < 2 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True))
    return x if is_alike else x.new_empty_strided(x.shape, strides).copy_(x)


def _laid_out(x: torch.Tensor, like: torch.Tensor, size: Binding) -> torch.Tensor:
    """The trace's views rest on its strides, which a decomposition may not keep."""
    axes = zip(like.shape, x.stride(), like.stride(), strict=True)
    if all(statically_known_true(length == 1) or statically_known_true(a == b) for length, a, b in axes):
        return x
    return torch.ops.prims.inductor_force_stride_order(x, [*map(size, like.stride())])
