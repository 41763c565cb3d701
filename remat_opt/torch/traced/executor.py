"""Running a model's calls by traced programs, each planned as a step of its own."""

import math
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError, PlanError, TraceError
from remat_opt.frontends.planner import AUTO, LEAST, Planner, carried_over
from remat_opt.torch.messages import logger, showing
from remat_opt.torch.optimizers import state_of
from remat_opt.torch.planning.solving import plan_graph
from remat_opt.torch.private.checkpoints import has_own_hooks
from remat_opt.torch.private.modes import without_lingering
from remat_opt.torch.settings import Settings
from remat_opt.torch.tensors import resident_bytes
from remat_opt.torch.traced.call import Call, Request
from remat_opt.torch.traced.capture import capture
from remat_opt.torch.traced.function import Invocation
from remat_opt.torch.traced.joint import Joint
from remat_opt.torch.traced.lowering import Lowered
from remat_opt.torch.traced.origins import Refusal
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.renaming import for_graph
from remat_opt.torch.traced.segments import SPARE, fuse
from remat_opt.torch.traced.sizes import Sizes, Values
from remat_opt.torch.traced.whole import MOST_TRACES, Whole

_HEADROOM = 1.25  # a length that has grown is planned for as this much longer, if that fits


class _Trace(NamedTuple):
    key: tuple[Any, ...]
    joint: Joint
    graphs: list[Lowered]  # for each size that has been asked for


def trace_step(request: Request, settings: Settings) -> Graph:
    def graph_of(call: Call) -> Graph:
        joint = capture(call, Sizes(call.tensors), loss_only=settings.loss_only)
        return Lowered(joint, call, settings, Planner(None, None, {}), (), 0).graph

    with showing(f"tracing and measuring {type(request.model).__name__}"), without_lingering():
        return Whole(settings.device).inspect(request, graph_of)


class TracedExecutor:
    """One that `stands_in` for the tape, which nobody asked for, must keep eager's kernels."""

    def __init__(self, planner: Planner, settings: Settings, *, stands_in: bool = False) -> None:
        self._planner, self._settings, self._stands_in = planner, settings, stands_in
        # Symbols make a trace slow, which pays where they spare a compilation for each length.
        self._lengths_vary = settings.compile and planner.saved is None
        self.whole = Whole(settings.device, lengths_vary=self._lengths_vary)
        self._traces: list[_Trace] = []  # the latest used comes first
        self._waiting: weakref.WeakSet[Invocation] = weakref.WeakSet()
        self.plan: Result | None = None
        self.graph: Graph | None = None
        self.parts: dict[str, int] = {}  # of the latest graph's `fixed_ram`
        self.beside = 0  # bytes to leave for the rest of the program
        self.sought: Graph | None = None  # the graph that had no plan

    def run(self, request: Request, *, is_rehearsal: bool = False) -> Any:
        """A rehearsal traces and plans, and changes nothing."""
        if has_own_hooks():
            raise Refusal("A trace would pass over the saved-tensor hooks that are on. Switch them off")
        with without_lingering():  # Dynamo would trace the one that serves another model's paged state
            if is_rehearsal:
                return self.whole.inspect(request, self.ready)
            return self.whole.run(request, self.run_graph)

    def waiting_bytes(self) -> int | None:
        """None if no step waits for its backward pass."""
        held = [x.bytes for x in self._waiting if not x.is_finished]
        return sum(held) if held else None

    def run_graph(self, call: Call) -> Any:
        program, values = self.ready(call)
        # A share, or "min", is of one step alone.
        invocation = Invocation(program, values, is_strict=self._planner.is_in_bytes)
        if (kept := self._kept_gradients(call)) > program.lowered.extra - self._state_bytes(call):
            invocation.warn_of(kept, "Gradients kept from an earlier step", "Raise the budget")
        waiting = sum(x.bytes for x in self._waiting)
        invocation.warn_of(waiting, "An earlier forward pass", "Wrap a module that runs both")
        self._waiting.add(invocation)
        return invocation.apply(call.tensors)

    def ready(self, call: Call) -> tuple[Program, Values]:
        """A program for the call as a step of its own."""
        lowered, values = self.locate(call)
        if not lowered.programs:
            try:
                lowered.programs.append(self._program(call, lowered))
            except (NoPlanError, PlanError):
                if not (self._kept_gradients(call) or self.beside):
                    raise
                plain = self.locate(call, is_alone=True)[0]
                plain.programs = lowered.programs = plain.programs or [self._program(call, plain)]
        program = lowered.programs[0]
        if not fuse(program, call.tensors, values):
            return self.ready(call)
        self.plan, self.graph = program.plan, program.lowered.graph
        return program, values

    def locate(self, call: Call, *, is_alone: bool = False) -> tuple[Lowered, Values]:
        """The smallest known graph that covers the call, or else a new one.

        For a step that `is_alone`, it leaves no room for earlier gradients or the rest of the program.
        """
        key = call.key()
        known = ((x, x.joint.sizes.values_for(call.tensors)) for x in self._traces if x.key == key)
        trace, values = next(((x, y) for x, y in known if y is not None), None) or self._new_trace(call, key)
        self._traces = [trace, *(x for x in self._traces if x is not trace)][:MOST_TRACES]
        trace.joint.require_apart(call)
        extra = sum(call.tensors[i].nbytes for i in trace.joint.sizes.misfits(call.tensors))
        state, kept = self._state_bytes(call), self._kept_gradients(call) * (not is_alone)
        given = call.unread_bytes + sum(x.nbytes for x in call.tensors)
        self.parts = {
            "weights, buffers and inputs": given,
            "optimizer state": state,
            "gradients of earlier steps": kept,
        }
        state += self.beside * (not is_alone)
        extra += state + kept
        alike = (x for x in trace.graphs if (extra > state) == (x.extra > state) and extra <= x.extra)
        covering = [x for x in alike if all(map(int.__le__, values, x.values))]
        if not covering:
            with showing(f"measuring {type(call.model).__name__}"):
                trace.graphs.append(Lowered(trace.joint, call, self._settings, self._planner, values, extra))
        return min(covering or trace.graphs[-1:], key=lambda x: x.graph.base_peak), values

    def _new_trace(self, call: Call, key: tuple[Any, ...]) -> tuple[_Trace, Values]:
        def traced(sizes: Sizes) -> _Trace:
            joint = capture(call, sizes, loss_only=self._settings.loss_only, keeps_kernels=self._stands_in)
            return _Trace(key, joint, [])

        if self._stands_in and call.source.recurrent:
            raise TraceError("A traced recurrent layer would round differently.")
        logger.info("Tracing %s%s", type(call.model).__name__, " again" if self._traces else "")
        with showing(f"tracing {type(call.model).__name__}"):
            if self._lengths_vary and call.source.varying:
                sizes = Sizes(call.tensors, call.source.varying)
                with suppress(TraceError):  # code that cannot take a symbolic size may still take a number
                    trace, values = traced(sizes), sizes.values_for(call.tensors)
                    if values is not None and not sizes.orders.keys() & trace.joint.updates:
                        return trace, values
            return traced(Sizes(call.tensors)), ()

    def _kept_gradients(self, call: Call) -> int:
        """The bytes of gradients from an earlier step, where the budget has yet to count them."""
        if self._settings.accumulate_gradients or not self._planner.is_in_bytes:
            return 0
        return sum(x.nbytes for x in call.trained if x.grad is not None and x.grad.layout == torch.strided)

    def _state_bytes(self, call: Call) -> int:
        """Of the optimizers' state, beyond what the options reserve. A saved plan has only that."""
        if self._planner.saved is not None or call.device.type == "meta":
            return 0
        held, coming = state_of({id(x): x for x in call.trained}, lambda x: resident_bytes(x, call.device))
        reserved = self._settings.optimizer_states * sum(x.nbytes for x in call.trained)
        return max(0, sum(resident_bytes(x, call.device) for x in held) + coming - reserved)

    def _program(self, call: Call, lowered: Lowered) -> Program:
        plan = next(filter(None, self._reused(call, lowered)), None) if self._planner.saved is None else None
        return Program(lowered, plan or self._solved(call, lowered.graph))

    def _reused(self, call: Call, lowered: Lowered) -> Iterator[Result | None]:
        """Plans that spare a search or a compilation, the best first."""
        planner, graph = self._planner, lowered.graph
        known = [x.programs[0] for trace in self._traces for x in reversed(trace.graphs) if x.programs]
        if planner.budget != AUTO:  # a changed number, such as a scale, leaves the graph as it was
            yield from (replace(x.plan) for x in known if x.lowered.graph.fingerprint == graph.fingerprint)
        # The schedule for another length is compiled already.
        for plan in (x.plan for x in known if x.joint is lowered.joint and lowered.values):
            budget = plan.budget if planner.budget == AUTO else planner.budget
            yield carried_over(plan, graph, None if budget == LEAST else budget)
        longer = tuple(math.ceil(_HEADROOM * value) for value in lowered.values)
        if longer and planner.is_in_bytes and lowered.joint.sizes.allow(longer):
            roomy = Lowered(lowered.joint, call, self._settings, planner, longer, lowered.extra)
            with suppress(NoPlanError):
                yield carried_over(self._solved(call, roomy.graph), graph, planner.budget)

    def _solved(self, call: Call, graph: Graph) -> Result:
        resident, saved = call.unread_bytes + sum(x.nbytes for x in call.tensors), self._planner.saved
        planner = self._planner if saved is None else replace(self._planner, saved=for_graph(saved, graph))
        spare, self.sought = SPARE * self._settings.compile, graph
        return plan_graph(planner, graph, call.device, resident=resident, spare=spare)
