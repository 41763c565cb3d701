"""One call of a traced program: its table, and the arguments that the interpreter asks for."""

import copy
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx

from remat_opt.torch.generators import Seeds
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.runtime.interpreter import Interpreter
from remat_opt.torch.runtime.paging import Pager
from remat_opt.torch.runtime.slots import PAGE_IN, Call, Instruction, Slot
from remat_opt.torch.runtime.table import Table
from remat_opt.torch.tensors import storage_bytes, tensors_in
from remat_opt.torch.traced.capture import is_random
from remat_opt.torch.traced.program import Program, Segment
from remat_opt.torch.traced.sizes import Values, is_size


class Run:
    """Its tensors are held here, and not by autograd, so that each can go on time."""

    def __init__(self, program: Program, values: Values) -> None:
        self.program, self.values = program, values
        self.size = program.joint.sizes.bound_to(values)
        self.given: dict[fx.Node, Any] = dict(program.joint.constants)
        self.slots: dict[str, Slot] = {}
        self.set_aside: list[int] = []  # paged for the next backward pass
        self.absent: frozenset[int] = frozenset()  # the results for which no gradient arrived
        program.runs.add(self)

    @property
    def bytes(self) -> int:
        return sum(storage_bytes(x.held) for x in self.slots.values() if x.held is not None)

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        program, joint = self.program, self.program.joint
        self.given.update(zip(joint.inputs, inputs, strict=True))
        self._lay_table()
        self.follow(program.forward)
        results = tuple(self.value(node).detach() for node in joint.results)
        for position, node in joint.updates.items():
            inputs[position].copy_(self.value(node))
        for name in program.lowered.held - program.read_later:
            self.slots[name].held = None
        return results

    def _lay_table(self) -> None:
        program = self.program
        self._table = table = Table(program.device, Pager(program.page_directory, program.plan.channels))
        self._interpreter = Interpreter(table, scope=weakref.proxy(self), trusts_plan=True)
        self.slots = {name: Slot() for name in program.numbers}
        for number, (slot, call) in enumerate(zip(self.slots.values(), program.calls, strict=True)):
            slot.number, slot.call = number, call
        table.slots = [*map(weakref.ref, self.slots.values())]
        for name in program.replayed:
            node = program.lowered.operations[name]
            generator = node.kwargs.get("generator")
            device = tensors_in(node.meta["val"])[0].device if is_random(node) else program.device
            is_custom = node.target.namespace not in ("aten", "remat_opt")
            self._own_call(name).seeds = _Draws(
                partial(Seeds, device, generator and self.given[generator], everything=is_custom)
            )  # type: ignore[assignment]

    def _own_call(self, name: str) -> Call:
        """A copy of an operation's call, for this run to change."""
        call = copy.copy(self.program.calls[self.program.numbers[name]])
        assert call is not None
        for slot in self._interpreter.alive(call.numbers):
            slot.call = call
        return call

    def follow(self, instructions: Sequence[Instruction]) -> None:
        with torch.autocast(self.program.device.type, enabled=False):  # its casts are in the graph
            self._interpreter.follow(instructions)

    def begin_backward(self) -> None:
        """For a subclass, which may have to make room first."""

    def expect(self, absent: frozenset[int]) -> None:
        """A zero gradient times an infinite slope must not spoil the gradients that did arrive."""
        feeds, operations = self.program.joint.feeds, self.program.lowered.operations
        for name, node in operations.items() if absent or self.absent else ():
            if node in feeds:
                call = self._own_call(name)
                call.func = partial(_cleared, call.func) if feeds[node] <= absent else call.func
        self.absent = absent
        self.follow([Instruction(PAGE_IN, self.set_aside)])

    def retain(self) -> dict[str, torch.Tensor]:
        """The tensors to hold for another backward pass. A plan with a storage pages most instead."""
        program, kept, self.set_aside = self.program, {}, []
        for name, slot in self.slots.items():
            if slot.held is not None or slot.arrival is not None:
                x = self._interpreter.arrived(slot).held
                if (
                    program.pages
                    and name not in program.lowered.held
                    and x.device == program.device
                    and is_plain(x)
                ):
                    self._table.write(slot)
                    self.set_aside.append(slot.number)
                else:
                    kept[name] = x
        return kept

    def rewind(self, kept: dict[str, torch.Tensor], pages: set[str]) -> None:
        for name, slot in self.slots.items():
            self._table.drop(slot)
            slot.held, slot.arrival, slot.page = kept.get(name), None, slot.page if name in pages else None

    def finish(self) -> None:
        self.given = {}
        self.clear()

    def clear(self) -> None:
        self.slots, self.set_aside = {}, []

    def value(self, node: fx.Node) -> Any:
        """A view is built anew for each use, so that none keeps its storage alive."""
        tensor = self.program.lowered.owned.get(node)
        if tensor is not None:
            slot = self.slots[tensor]
            return (
                slot.held
                if slot.held is not None or slot.page is None
                else self._interpreter.arrived(slot).held
            )
        if node in self.given:
            return self.given[node]
        if is_size(node):
            return self.size(node.meta["size"])
        if node.meta.get("val") is None:
            return None
        views = self.program.views
        root = None if self.values else views.roots.get(node)  # it remembers layouts, which sizes change
        return self._view(node) if root is None else views.build(node, self.value(root), self._view)

    def _view(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.value)
        return node.target(*args, **kwargs)

    def arguments_of(self, segment: Segment) -> list[Any]:
        """The kernel empties this list, and so frees each tensor that nothing else holds."""
        arguments = [self.values[symbol] for symbol in segment.symbols]
        arguments += [torch.tensor(flag <= self.absent, device=self.program.device) for flag in segment.flags]
        arguments += [self._as_traced(node) for node in segment.inputs]
        for name in segment.freed:
            self.slots[name].arrival = None
            self._table.drop(self.slots[name])
        return arguments

    def _as_traced(self, node: fx.Node) -> torch.Tensor:
        """Compiled code is for one layout, and a kernel outside it may choose another than its fake one."""
        x, strides = self.value(node), tuple(map(self.size, node.meta["val"].stride()))
        if x.stride() == strides or all(
            length < 2 or a == b for length, a, b in zip(x.shape, x.stride(), strides, strict=True)
        ):
            return x
        return x.new_empty_strided(x.shape, strides).copy_(x)


class _Draws:
    """A random operation's first run draws afresh, and its reruns draw the same."""

    def __init__(self, read: Any) -> None:
        self._read, self._seeds = read, None

    def replayed(self) -> Any:
        if self._seeds is not None:
            return self._seeds.replayed()
        self._seeds = self._read()
        return nullcontext()


def _cleared(func: Any, *args: Any, **kwargs: Any) -> Any:
    made = func(*args, **kwargs)
    for x in tensors_in(made):
        if x.is_floating_point():
            x.nan_to_num_(0, 0, 0)
    return made
