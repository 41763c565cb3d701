"""Tracing under watch, and judging what the model's code changed besides tensors.

A change that every step would make is refused. One that is made only once is a cache or a flag. If it
holds no tensor it is made when the step runs, and if it holds constants the graph computes them anew.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx

from remat_opt.errors import TraceError
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.capture import ALIASES, Joint, capture, may_draw
from remat_opt.torch.traced.guards import Guards
from remat_opt.torch.traced.origins import Origins
from remat_opt.torch.traced.outside import RANDOM
from remat_opt.torch.traced.places import Place
from remat_opt.torch.traced.readings import Draws
from remat_opt.torch.traced.recording import record
from remat_opt.torch.traced.sites import Site, is_foreign, module_of
from remat_opt.torch.traced.step import run_step
from remat_opt.torch.traced.watch import Change, Watch


class Guarded(NamedTuple):
    joint: Joint
    guards: Guards
    changes: list[Change]  # to make when the step runs


def capture_guarded(call: Call, *, loss_only: bool) -> Guarded:
    """Leaves all Python state as it was, whether it succeeds or not."""
    watch = Watch(call)
    try:
        joint = capture(call, watch, loss_only=loss_only)
    finally:
        watch.undo()
    changes = watch.changes
    if changes:
        lasting = [c for c in changes if isinstance(c.place, Draws) or c.place in watch.arguments]
        for change in lasting or _repeated(call, joint, changes, loss_only=loss_only):
            raise _refusal(call, change, loss_only=loss_only)
    watch.guard_values()
    return Guarded(joint, Guards(watch.reach), [] if any(c.tensors for c in changes) else changes)


def _repeated(call: Call, joint: Joint, changes: list[Change], *, loss_only: bool) -> list[Change]:
    """The changes that are not made once and for all, found by tracing two steps in a row."""
    first, second = Watch(call), Watch(call)
    sizes: list[int] = []
    moved: list[bool] = []

    def twice(inputs: Sequence[torch.Tensor], origins: Origins) -> list[Any]:
        one = run_step(call, inputs, origins, first, loss_only=loss_only)[0]
        stored = [x for change in first.changes for x in change.tensors]
        versions = [x._version for x in stored]
        two = run_step(call, inputs, origins, second, loss_only=loss_only)[0]
        sizes.extend((len(one), len(two)))
        moved.append(versions != [x._version for x in stored])
        return [*one, *two, *stored]

    storing = [change for change in changes if change.tensors]
    with ExitStack() as stack:
        stack.callback(first.undo)
        stack.callback(second.undo)
        try:
            graph = record(call, twice).graph
        except TraceError:
            return storing or changes
    if second.changes:
        again = {change.name for change in second.changes}
        return [change for change in changes if change.name in again] or changes
    outputs = graph.output_node().args[0]
    one, two, stored = outputs[: sizes[0]], outputs[sizes[0] : sum(sizes)], outputs[sum(sizes) :]
    numbers = _value_numbers(graph)
    alike = [numbers.get(node) for node in one] == [numbers.get(node) for node in two]
    inputs = list(graph.find_nodes(op="placeholder"))
    fixed = {inputs[i] for i in range(call.parameters, call.state) if i not in joint.updates}
    return [] if alike and not any(moved) and _are_constant(stored, fixed) else storing


def _value_numbers(graph: fx.Graph) -> dict[fx.Node, int]:
    """Equal for nodes that compute the same thing in the same way."""
    numbers: dict[fx.Node, int] = {}
    known: dict[Hashable, int] = {}
    for node in graph.nodes:
        if node.target in ALIASES:
            numbers[node] = numbers[node.all_input_nodes[0]]
            continue
        target = repr(getattr(graph.owning_module, node.target)) if node.op == "get_attr" else node.target
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda source: f"%{numbers[source]}")
        numbers[node] = known.setdefault((target, repr(arguments)), len(known))
    return numbers


def _are_constant(nodes: Sequence[fx.Node], fixed: set[fx.Node]) -> bool:
    pending, seen = [node for node in nodes if isinstance(node, fx.Node)], set(fixed)
    while pending:
        node = pending.pop()
        if node not in seen:
            if node.op == "placeholder" or may_draw(node):
                return False
            seen.add(node)
            pending += node.all_input_nodes
    return True


def _refusal(call: Call, change: Change, *, loss_only: bool) -> TraceError:
    """Traces once more, a line at a time, to find where the change is made."""
    watch, found = Watch(call), [call.sites.entry]
    suspects: list[Place] = []
    looked_at = 0

    def is_made() -> bool:
        nonlocal looked_at
        places = watch.reach.places
        suspects.extend(place for place in places[looked_at:] if place.name == change.place.name)
        looked_at = len(places)
        return any(place.change() == change.name for place in suspects)

    def step(inputs: Sequence[torch.Tensor], origins: Origins) -> list[Any]:
        with _until(is_made, call, found):
            return run_step(call, inputs, origins, watch, loss_only=loss_only)[0]

    try:
        with suppress(TraceError):
            record(call, step)
    finally:
        watch.undo()
    if isinstance(change.place, Draws):
        return found[-1].refusal(*RANDOM)
    return found[-1].refusal(
        f"the code changes {change.name}, which a plan would not repeat",
        "Return the value, keep it in a registered buffer",
    )


@contextmanager
def _until(has_happened: Callable[[], bool], call: Call, found: list[Site]) -> Iterator[None]:
    """Adds to `found` the site of the user's line after which `has_happened`."""
    latest: list[Site] = []

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        if len(found) > 1 or is_foreign(module_of(frame)):
            return None
        if latest and has_happened():
            found.append(latest[0])
        # After a return, the caller's line goes on.
        latest[:] = [call.sites.at(frame.f_back if event == "return" else frame)]
        return on_line

    previous = sys.gettrace()
    sys.settrace(on_line)
    try:
        yield
    finally:
        sys.settrace(previous)
