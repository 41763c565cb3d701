"""Choosing the executor for each call."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MethodType
from typing import Any, TypeAlias

import torch

from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError, OptionError, RematError, TraceError
from remat_opt.frontends.planner import AUTO, LEAST, Planner
from remat_opt.torch.activity import activity, entering
from remat_opt.torch.messages import logger, warn
from remat_opt.torch.planning.floor import explain_floor
from remat_opt.torch.planning.lowering import GRADIENTS_STAY, is_tape_plan
from remat_opt.torch.private.compilers import backend_name
from remat_opt.torch.private.modes import is_exporting, linger, take_out
from remat_opt.torch.private.modules import (
    INDUCTOR,
    call_as_usual,
    call_plainly,
    compiled_part,
    keep_fast_paths,
)
from remat_opt.torch.private.optimizers import every_optimizer
from remat_opt.torch.private.tracing import FakeTensor
from remat_opt.torch.settings import Settings
from remat_opt.torch.tape.executor import TapeExecutor, TapeFailure
from remat_opt.torch.tape.inference import Inference
from remat_opt.torch.tape.watcher import Watcher
from remat_opt.torch.tensors import leaves_of
from remat_opt.torch.traced.call import Request
from remat_opt.torch.traced.executor import TracedExecutor
from remat_opt.torch.traced.whole import is_capturing

Model: TypeAlias = torch.nn.Module | None  # None for a function
Forward = Callable[..., Any]

_ROUNDED_OTHERWISE = ("rnn", "fused_lstm", "fused_gru", "cudnn_batch_norm", "miopen_batch_norm")  # in a trace
_FOR_ONE_GRAPH = ("constraints", "warm_start", "reorder", "order", "method")
_SECONDS_TO_TRACE_A_CALL = 0.03  # with its gradient


class Runner:
    """The tape, unless the options need a trace or only a trace fits.

    One that `is_for_all` covers every model that it meets, as a wrapped function does.
    """

    def __init__(self, planner: Planner, settings: Settings, *, is_for_all: bool = False) -> None:
        self._planner, self._settings, self._is_for_all = planner, settings, is_for_all
        self._backends: set[str | None] = set()  # that have been warned of
        self.goes_on: dict[int, bool] = {}  # by the id of a module: whether its step goes on after its call
        self.last_called: int | None = None  # the id of the module whose step ended with its call just now
        given = planner.options.get("warm_start") if planner.saved is None else planner.saved.schedule or ()
        # The tape may leave its plan, and so could break a constraint.
        saved = () if planner.saved is None else planner.saved.constraints
        is_constrained = bool(planner.options.get("constraints")) or any(x != GRADIENTS_STAY for x in saved)
        has_traced_plan = given is not None and not is_tape_plan(given)
        self.needs_trace = planner.reorders or is_constrained or has_traced_plan
        self.tape = TapeExecutor(planner, settings, runs_all=not self.needs_trace)
        self._traced, self._inference = TracedExecutor(planner, settings), Inference(self.tape)
        self.latest: TapeExecutor | TracedExecutor = self.tape
        self.tape.outside.watch = weakref.WeakMethod(self.watch)
        keep_fast_paths()
        every_optimizer()

    @property
    def plan(self) -> Result | None:
        return self.latest.plan

    @property
    def graph(self) -> Graph | None:
        return self.latest.graph

    @cached_property
    def for_parts(self) -> "Runner":
        """For the other ways into the model. Options that name operations are for its `forward` alone."""
        planner, saved = self._planner, self._planner.saved
        if saved is None and not self.needs_trace and "warm_start" not in planner.options:
            return self
        options = {x: y for x, y in planner.options.items() if x not in _FOR_ONE_GRAPH}
        budget = planner.budget if saved is None else planner.budget or saved.budget or saved.peak_ram
        return Runner(replace(planner, budget=budget, saved=None, options=options), self._settings)

    def prepare(self, model: Model, forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Plan for an example, and leave the model as it was."""
        request, backend = uncompiled(Request(model, forward, args, kwargs))
        with entering(), torch.enable_grad():
            self._step(request, backend, is_rehearsal=True)
        if self.plan is None:
            remedy = "Unfreeze it, or call it under no_grad."
            raise TraceError(f"Nothing that the model returns needs a gradient. {remedy}")

    def placed(self, weight: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
        """A parameter is about to become `moved`. A model that is too large is paged as it arrives."""
        if isinstance(weight, torch.nn.Parameter):
            self.tape.outside.place(moved, is_trained=weight.requires_grad)
        return moved

    def fits(self, model: Model, forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Like `prepare`, with no time spent on saying why not."""
        request = uncompiled(Request(model, forward, args, kwargs))[0]
        try:
            if self._must_trace(model):
                self.prepare(*request)
            else:
                with entering(), torch.enable_grad():
                    self.tape.run(*request, is_rehearsal=True)
        except TapeFailure as failure:
            if not isinstance(failure.error, NoPlanError):
                raise failure.error from None
            return False
        except (NoPlanError, torch.OutOfMemoryError):
            return False
        return True

    def run(self, model: Model, forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A wrapped call inside another, or inside a scope, comes under the outer budget."""
        if is_capturing() or is_exporting():
            return forward(*args, **kwargs)
        request = Request(model, forward, args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._enter)(request, backend_name())
        return self._enter(request, None)

    def _enter(self, request: Request, backend: str | None) -> Any:
        scope = activity.scope
        if activity.is_inside:
            return request.forward(*request.args, **request.kwargs)
        if scope is not None and (scope.runner is not self.for_parts or scope.is_open):
            return scope.run(request, backend)
        return self.call(request, is_trained=torch.is_grad_enabled(), backend=backend)

    def call(self, request: Request, *, is_trained: bool, backend: str | None) -> Any:
        """A step that ends with the call. `backend` is that of the `torch.compile` that makes it."""
        quick = torch.compile(request.forward) if backend == INDUCTOR and not is_trained else request.forward
        request, inner = uncompiled(request)
        with entering():
            if not is_trained:
                return self._inference.run(*self.for_tape(request), quick)
            returned = self._step(request, backend or inner, is_rehearsal=False)
        self.watch()
        return returned

    def watch(self) -> None:
        """Count what the caller allocates, until the backward pass or the end of an optimizer's step."""
        outside, watchers = self.tape.outside, take_out(Watcher)
        own = [x for x in watchers if x.outside is outside and not x.is_over and x.is_needed()]
        own = own or [Watcher(outside, outside.needs_watching)] * outside.needs_watching()
        linger([*(x for x in watchers if x.outside is not outside), *own])

    def for_tape(self, request: Request) -> Request:
        return request._replace(model=None) if self._is_for_all else request

    def _step(self, request: Request, backend: str | None, *, is_rehearsal: bool) -> Any:
        self.note_backend(backend)
        if (must_trace := self._must_trace(request.model)) or self.latest is self._traced:
            self.latest = self._traced
            try:
                return self._run_traced(request, is_rehearsal)
            except NoPlanError as error:
                raise self._explained(error) from None
            except TraceError:
                if must_trace:
                    raise
            self.latest = self.tape
        tape, is_first = self.tape, request.model is not None and self.tape.plan is None
        for is_last_resort in (not is_first, True):
            try:
                return tape.run(
                    *self.for_tape(request), is_rehearsal=is_rehearsal, is_last_resort=is_last_resort
                )
            except TapeFailure as error:
                failure = error.with_traceback(None)
            if not is_last_resort and self._trace_stands_in(request, failure, is_rehearsal):
                break
            if is_last_resort or not tape.could_page(failure):
                raise tape.error_for(failure)
        if not is_rehearsal and self.plan and (excess := failure.forward_peak - (self.plan.budget or 0)) > 0:
            remedy = "which only a trace can meet. Give wrap an example, to trace before it."
            warn(f"The first forward pass went {format_bytes(excess)} over the budget, {remedy}")
        return self._run_traced(request, is_rehearsal)

    def _run_traced(self, request: Request, is_rehearsal: bool) -> Any:
        tape, traced, outside = self.tape, self._traced, self.tape.outside
        if is_rehearsal or not outside.counts or has_no_values(request.model):
            return traced.run(request, is_rehearsal=is_rehearsal)
        start = tape.start(self.for_tape(request).model, request.forward, leaves_of(request[2:]))[0]
        traced.beside = outside.beside_a_trace(start)
        returned = traced.run(request)
        outside.note_call(tape.catalog(start.device), start.budget or math.inf)
        outside.note_traced_step(start, traced.waiting_bytes, returned)
        return returned

    def note_backend(self, backend: str | None) -> None:
        """`torch.compile`, outside the wrapper or inside, means the same as compile=True."""
        if backend == INDUCTOR and not self._settings.compile:
            self._settings = self.tape.splitter.settings = replace(self._settings, compile=True)
            self._traced = TracedExecutor(self._planner, self._settings)
        # An eager backend runs the kernels that the tape does.
        elif backend not in (None, INDUCTOR, *self._backends) and not str(backend).endswith("eager"):
            self._backends.add(backend)
            warn(f"The model runs without {backend}, since a plan is compiled only by Inductor.")

    def _explained(self, error: NoPlanError) -> NoPlanError:
        traced, planner = self._traced, self._planner
        if traced.sought is None or planner.is_constrained or planner.budget in (None, AUTO, LEAST):
            return error
        return NoPlanError(explain_floor(traced.sought, planner.budget or 0, traced.parts, ()))

    def _must_trace(self, model: Model) -> bool:
        if model is None and self.needs_trace:
            remedy = "Put the function in one's forward."
            raise OptionError(f"Reordering, constraints and a traced graph's plan need a module. {remedy}")
        if must := self.needs_trace or has_no_values(model):
            self._settings.require_traceable()
        return must

    def _trace_stands_in(self, request: Request, failure: TapeFailure, is_rehearsal: bool) -> bool:
        """Only in a first step, and only where it gives eager's bits and can be had in time."""
        planner, settings = self._planner, self._settings
        limit = planner.options.get("time_limit") or math.inf
        left = limit - len(failure.kernels) * _SECONDS_TO_TRACE_A_CALL
        # A trace holds the logits whole and all the state, so it cannot beat a tape that does not.
        is_lighter = failure.was_split or settings.optimizer_in_backward or self.tape.paging.pool is not None
        if is_lighter or not failure.is_undone:
            return False
        if left < math.inf:
            planner = replace(planner, options={**planner.options, "time_limit": left})
        try:
            if (
                left <= 0
                or failure.has_script
                or any(name in x for x in failure.kernels for name in _ROUNDED_OTHERWISE)
            ):
                raise TraceError("it would exceed time_limit" if left <= 0 else "it would round differently")
            traced = TracedExecutor(planner, settings, stands_in=True)
            traced.run(request, is_rehearsal=True)
            if traced.whole.has_effects and not is_rehearsal:
                raise TraceError("it would repeat the side effects of the tape's try. Give wrap an example.")
        except RematError as error:
            logger.info("A trace cannot stand in: %s", error)
            return False
        logger.info("Only a trace meets the budget, and now stands in for %s", type(request.model).__name__)
        self.latest = self._traced = traced
        return True

    def __reduce__(self) -> Any:
        return Runner, (self._planner, self._settings)  # a copy plans again


def has_no_values(model: Model) -> bool:
    first = None if model is None else next(model.parameters(), None)
    return isinstance(first, FakeTensor) or getattr(first, "is_meta", False)


def uncompiled(request: Request) -> tuple[Request, str | None]:
    """A compiled model would be one kernel to the plan, so its own code is taken. With its backend."""
    owner = getattr(request.forward, "__self__", request.model)
    part, backend = (isinstance(owner, torch.nn.Module) and compiled_part(owner)) or (None, None)
    if part is None or (part is owner and getattr(request.forward, "__func__", None) is not call_as_usual):
        return request, backend
    return request._replace(forward=MethodType(call_plainly, part)), backend
