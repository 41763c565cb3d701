"""One call of a traced program, on a table of its own."""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from remat_opt.torch.generators import Seeds
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.runtime.interpreter import Interpreter
from remat_opt.torch.runtime.paging import Pager
from remat_opt.torch.runtime.slots import PAGE_IN, Instruction, Slot
from remat_opt.torch.runtime.table import Table
from remat_opt.torch.tensors import storage_bytes, tensors_in
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.sizes import Values


class Run:
    """Its tensors are held here, and not by autograd, so that each can go on time."""

    def __init__(self, program: Program, values: Values, slots: Iterable[Slot] | None = None) -> None:
        self.program, self.values, self.size = program, values, program.joint.sizes.bound_to(values)
        self.repeats_layouts = not values  # with symbols, each call may have other sizes
        self.absent: frozenset[int] = frozenset()  # the results for which no gradient arrived
        self.set_aside: list[int] = []  # paged for the next backward pass
        self.slots = dict(zip(program.numbers, slots or _new_slots(program), strict=False))
        pager = Pager(program.lowered.settings.page_directory, program.plan.channels)
        self.table = Table(program.lowered.device, pager)
        self.table.slots = [*map(weakref.ref, self.slots.values())]
        self._interpreter = Interpreter(self.table, scope=weakref.proxy(self), trusts_plan=True)

    @property
    def bytes(self) -> int:
        """Without its inputs."""
        own = (self.slots[str(node.id)].held for node in self.program.lowered.graph.nodes)
        return sum(storage_bytes(x) for x in own if x is not None)

    def tensor(self, name: str) -> Any:
        slot = self.slots[name]
        return (self._interpreter.arrived(slot) if slot.page else slot).held

    def value(self, node: fx.Node) -> Any:
        return self.program.argument(node).build(self)

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        program, joint = self.program, self.program.joint
        for node, x in (*zip(joint.inputs, inputs, strict=True), *joint.constants.items()):
            self.slots[node.name].held = x
        for name in program.replayed:
            is_custom = program.lowered.operations[name].target.namespace not in ("aten", "remat_opt")
            made = tensors_in(program.lowered.operations[name].meta["val"])
            device = program.lowered.device if is_custom else made[0].device
            self._surround(name, partial(_drawn_alike, partial(Seeds, device, everything=is_custom), []))
        self._follow(program.forward)
        results = tuple(self.value(node).detach() for node in joint.results)
        for position, node in joint.updates.items():
            inputs[position].copy_(self.value(node))
        for name in program.lowered.held - program.read_later:
            self.slots[name].held = None
        return results

    def backward(self, arrived: Sequence[torch.Tensor | None]) -> dict[int, torch.Tensor]:
        """From the results' gradients to the inputs', by position."""
        joint, operations = self.program.joint, self.program.lowered.operations
        self.absent = absent = frozenset(position for position in joint.tangents if arrived[position] is None)
        unreached = {node for node, feeds in joint.feeds.items() if feeds <= absent} if absent else set()
        for name in operations.keys() & {node.name for node in unreached}:
            self._surround(name, _cleared)
        for position, node in joint.tangents.items():
            like, tangent = node.meta["val"], arrived[position]
            if tangent is None:
                tangent = torch.zeros([*map(self.size, like.shape)], dtype=like.dtype, device=like.device)
            self.slots[node.name].held = tangent.contiguous()
        self._follow([Instruction(PAGE_IN, self.set_aside), *self.program.backward])
        return {i: self.value(node) for i, node in joint.gradients.items() if node not in unreached}

    def fork(self) -> "Run":
        """A copy for a backward pass that is not the last. With a storage, this one pages what it holds."""
        lowered, leaving = self.program.lowered, list[Slot]()
        for name in map(str, (x.id for x in lowered.graph.nodes) if self.program.pages else ()):
            slot = self.slots[name]
            x = self.tensor(name) if slot.arrival else slot.held
            is_own = x is not None and name not in lowered.held and x.device == lowered.device
            if is_own and is_plain(x) and self.table.write(slot):
                leaving.append(slot)
        twin = Run(self.program, self.values, map(copy.copy, self.slots.values()))
        for slot in leaving:
            self.table.drop(slot)
        twin.set_aside, self.set_aside = self.set_aside, self.set_aside + [x.number for x in leaving]
        return twin

    def _follow(self, instructions: Sequence[Instruction]) -> None:
        with torch.autocast(self.table.device.type, enabled=False):  # its casts are in the graph
            self._interpreter.follow(instructions)

    def _surround(self, name: str, wrapper: Callable[..., Any]) -> None:
        """For this run alone, `wrapper` gets the operation's function and arguments."""
        call: Any = copy.copy(self.slots[name].call)
        call.func = partial(wrapper, call.func)
        for slot in self._interpreter.alive(call.numbers):
            slot.call = call


def _new_slots(program: Program) -> Iterable[Slot]:
    for number in program.numbers.values():
        slot = Slot()
        slot.number, slot.call = number, program.calls.get(number)
        yield slot


def _drawn_alike(read: Any, first: list[Seeds], func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A random operation's first run draws afresh, and its reruns draw the same."""
    if not first:
        first.append(read(kwargs.get("generator")))
        return func(*args, **kwargs)
    with first[0].replayed():
        return func(*args, **kwargs)


def _cleared(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A zero gradient times an infinite slope must not spoil the gradients that did arrive."""
    made = func(*args, **kwargs)
    for x in filter(torch.is_floating_point, tensors_in(made)):
        x.nan_to_num_(0, 0, 0)
    return made
