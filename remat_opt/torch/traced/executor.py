"""Running a model's calls by traced programs, each planned as a step of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError, PlanError
from remat_opt.frontends.planner import AUTO, LEAST, Planner, carried_over
from remat_opt.torch.planning.solving import plan_graph, showing
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.capture import capture
from remat_opt.torch.traced.function import apply
from remat_opt.torch.traced.overruns import kept_gradients, warn_of_overrun
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.renaming import for_graph
from remat_opt.torch.traced.run import Run
from remat_opt.torch.traced.segments import SPARE, fuse
from remat_opt.torch.traced.sizes import Sizes, Values
from remat_opt.torch.traced.traces import Fit, Trace, Traces, lower_call
from remat_opt.torch.traced.whole import Whole

_HEADROOM = 1.25  # a length that has grown is planned for as this much longer, if that fits


def trace_step(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings
) -> Graph:
    def graph_of(call: Call) -> Graph:
        return lower_call(
            capture(call, Sizes(call.tensors), loss_only=settings.loss_only), call, settings
        ).graph

    with showing(f"tracing and measuring {type(model).__name__}"):
        graph: Graph = Whole(settings.device, lengths_vary=False).inspect(
            model, model, args, kwargs, graph_of
        )
    return graph


class TracedExecutor:
    """Runs `forward(*args, **kwargs)`, which uses the parameters and buffers of `model`, by a trace.

    One that `stands_in` for the tape, which nobody asked for, must keep eager's kernels.
    """

    def __init__(self, planner: Planner, settings: Settings, *, stands_in: bool = False) -> None:
        self._planner, self._settings = planner, settings
        self._traces = Traces(planner, settings, keeps_kernels=stands_in)
        self._whole = Whole(
            settings.device,
            lengths_vary=settings.compile and planner.saved is None,
            allows_recurrent=not stands_in,
        )
        self.latest: Program | None = None

    @property
    def plan(self) -> Result | None:
        return None if self.latest is None else self.latest.plan

    @property
    def graph(self) -> Graph | None:
        return None if self.latest is None else self.latest.lowered.graph

    def prepare(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """Trace and plan, and change nothing."""
        self._whole.inspect(model, forward, args, kwargs, self.ready)

    def run(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        return self._whole.run(model, forward, args, kwargs, self.run_graph)

    def run_graph(self, call: Call) -> Any:
        trace, program, values = self.ready(call)
        if self._planner.is_in_bytes:  # a share, or "min", is of one step alone
            program.is_strict = True
            programs = (each for trace in self._traces for fit in trace.fits for each in fit.programs)
            waiting = sum(run.bytes for each in programs for run in each.runs)
            warn_of_overrun(program.plan, waiting, "An earlier forward pass", "Wrap a module that runs both")
        return apply(Run(program, values), call.tensors)

    def locate(self, call: Call) -> tuple[Trace, Fit, Values]:
        """The call's trace and graph, with no plan yet."""
        trace, values = self._traces.find(call)
        extra = trace.joint.sizes.copied_bytes(call.tensors) + kept_gradients(
            call, self._planner, self._settings
        )
        return trace, self._traces.fit(trace, call, values, extra), values

    def ready(self, call: Call) -> tuple[Trace, Program, Values]:
        """With a program for the call as a step of its own."""
        while True:
            trace, fit, values = self.locate(call)
            kept = kept_gradients(call, self._planner, self._settings)
            try:
                program = self._program(call, trace, fit)
            except (NoPlanError, PlanError):
                if not kept:
                    raise
                copies = trace.joint.sizes.copied_bytes(call.tensors)
                program = self._program(call, trace, self._traces.fit(trace, call, values, copies))
                fit.programs.append(program)  # so that the search is not made again
            if program.lowered is not fit.lowered:
                warn_of_overrun(program.plan, kept, "Gradients kept from an earlier step", "Raise the budget")
            if self._settings.compile:
                fuse(program, call.tensors)
            if trace.joint.sizes.allow(values):  # compiling may have assumed more
                self.latest = program
                return trace, program, values

    def _program(self, call: Call, trace: Trace, fit: Fit) -> Program:
        if not fit.programs:
            plan = self._reused(trace, fit) or self._with_headroom(call, trace, fit)
            plan = plan or self._solved(call, fit.lowered.graph)
            fit.programs.append(
                Program(trace.joint, fit.lowered, plan, fit.values, call.device, self._settings)
            )
        return fit.programs[0]

    def _reused(self, trace: Trace, fit: Fit) -> Result | None:
        if self._planner.saved is not None:
            return None
        # A changed number, such as a scale, leaves the graph as it was.
        for other in () if self._planner.budget == AUTO else self._traces:
            for program in (program for each in other.fits for program in each.programs):
                if program.lowered.graph.fingerprint == fit.lowered.graph.fingerprint:
                    return replace(program.plan)
        # The schedule for another length is compiled already.
        others = (each.programs[0].plan for each in reversed(trace.fits) if each.programs and each.values)
        return next(filter(None, (self._carried_over(plan, fit.lowered.graph) for plan in others)), None)

    def _with_headroom(self, call: Call, trace: Trace, fit: Fit) -> Result | None:
        values = tuple(math.ceil(_HEADROOM * value) for value in fit.values)
        if values and self._planner.is_in_bytes and trace.joint.sizes.allow(values):
            with suppress(NoPlanError):
                roomy = self._solved(call, self._traces.lower(trace, call, values, fit.extra).graph)
                return self._carried_over(roomy, fit.lowered.graph)
        return None

    def _carried_over(self, plan: Result, graph: Graph) -> Result | None:
        budget = plan.budget if self._planner.budget == AUTO else self._planner.budget
        return carried_over(plan, graph, None if budget == LEAST else budget)

    def _solved(self, call: Call, graph: Graph) -> Result:
        resident, spare = call.others + sum(x.nbytes for x in call.tensors), SPARE * self._settings.compile
        saved = self._planner.saved
        planner = self._planner if saved is None else replace(self._planner, saved=for_graph(saved, graph))
        return plan_graph(planner, graph, call.device, resident=resident, spare=spare)
