"""Choosing the executor for each call."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError, OptionError, RematError, TraceError
from remat_opt.frontends.planner import Planner
from remat_opt.torch.planning.lowering import GRADIENTS_STAY, is_tape_plan
from remat_opt.torch.planning.solving import logger, warn
from remat_opt.torch.private.modules import tables_of
from remat_opt.torch.private.tracing import FakeTensor
from remat_opt.torch.settings import Settings
from remat_opt.torch.tape.executor import TapeExecutor, TapeFailure
from remat_opt.torch.traced.call import Request
from remat_opt.torch.traced.executor import TracedExecutor
from remat_opt.torch.traced.origins import Refusal
from remat_opt.torch.traced.whole import is_capturing

Model: TypeAlias = torch.nn.Module | None  # None for a function
Forward = Callable[..., Any]

_ROUNDED_OTHERWISE = ("rnn", "fused_lstm", "fused_gru", "cudnn_batch_norm", "miopen_batch_norm")  # in a trace
_SECONDS_TO_TRACE_A_CALL = 0.03  # with its gradient

_running = threading.local()  # a wrapped call inside another comes under the outer budget


class Runner:
    """The tape, unless the options need a trace or only a trace fits."""

    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner, self._settings, self._compiles = planner, settings, settings.compile
        self._tape, self._traced = TapeExecutor(planner, settings), TracedExecutor(planner, settings)
        self._latest: TapeExecutor | TracedExecutor = self._tape
        given = planner.options.get("warm_start") if planner.saved is None else planner.saved.schedule or ()
        # The tape may leave its plan, and so could break a constraint.
        saved = () if planner.saved is None else planner.saved.constraints
        is_constrained = bool(planner.options.get("constraints")) or any(x != GRADIENTS_STAY for x in saved)
        has_traced_plan = given is not None and not is_tape_plan(given)
        self.needs_trace = planner.reorders or is_constrained or has_traced_plan
        if settings.compile:
            settings.require_traceable()

    @property
    def plan(self) -> Result | None:
        return self._latest.plan

    @property
    def graph(self) -> Graph | None:
        return self._latest.graph

    def prepare(self, model: Model, forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Plan for an example, and leave the model as it was."""
        with _outermost(), torch.enable_grad():
            self._step(Request(model, forward, args, kwargs), is_rehearsal=True)
        if self.plan is None:
            remedy = "Unfreeze it, or call it under no_grad."
            raise TraceError(f"Nothing that the model returns needs a gradient. {remedy}")

    def run(self, model: Model, forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling() and not is_capturing():
            return torch.compiler.disable(self.run)(model, forward, args, kwargs)
        if is_capturing() or not torch.is_grad_enabled() or getattr(_running, "is_set", False):
            return forward(*args, **kwargs)
        with _outermost():
            return self._step(Request(model, forward, args, kwargs), is_rehearsal=False)

    def _step(self, request: Request, *, is_rehearsal: bool) -> Any:
        if (must_trace := self._must_trace(request.model)) or self._compiles or self._latest is self._traced:
            self._latest = self._traced
            try:
                return self._traced.run(request, is_rehearsal=is_rehearsal)
            except (TraceError, NoPlanError) as error:
                if must_trace or (isinstance(error, NoPlanError) and not self._compiles):
                    raise
                if self._compiles:  # the budget comes first, and the tape keeps it for more models
                    reason = f"{error.args[0]}." if isinstance(error, Refusal) else error
                    reason = "No compiled plan fits the budget." if isinstance(error, NoPlanError) else reason
                    warn(f"The model runs uncompiled from here on. {reason}")
            self._compiles, self._latest = False, self._tape
        try:
            with _attributes_restored(request.model) if is_rehearsal else nullcontext():
                return self._tape.run(*request, is_rehearsal=is_rehearsal)
        except TapeFailure as error:
            failure = error.with_traceback(None)
        if not self._trace_stands_in(request, failure, is_rehearsal):
            raise self._tape.error_for(failure)
        if not is_rehearsal and self.plan and (excess := failure.forward_peak - (self.plan.budget or 0)) > 0:
            remedy = "which only a trace can meet. Give wrap an example, to trace before it."
            warn(f"The first forward pass went {format_bytes(excess)} over the budget, {remedy}")
        return self._traced.run(request, is_rehearsal=is_rehearsal)

    def _must_trace(self, model: Model) -> bool:
        if model is None and (self.needs_trace or self._compiles):
            remedy = "Put the function in one's forward."
            raise OptionError(f"Reordering, compile=True and a traced graph's plan need a module. {remedy}")
        first = None if model is None else next(model.parameters(), None)
        if must := self.needs_trace or isinstance(first, FakeTensor) or getattr(first, "is_meta", False):
            self._settings.require_traceable()
        return must

    def _trace_stands_in(self, request: Request, failure: TapeFailure, is_rehearsal: bool) -> bool:
        """Only in a first step, and only where it gives eager's bits and can be had in time."""
        planner, settings = self._planner, self._settings
        limit = planner.options.get("time_limit") or math.inf
        left = limit - len(failure.kernels) * _SECONDS_TO_TRACE_A_CALL
        is_first = request.model is not None and failure.is_undone and self._tape.plan is None
        # A trace holds the logits whole and all the gradients, so it cannot beat a tape that does not.
        if not is_first or failure.was_split or settings.optimizer_in_backward or settings.compile:
            return False
        if left < math.inf:
            planner = replace(planner, options={**planner.options, "time_limit": left})
        try:
            if left <= 0 or any(name in x for x in failure.kernels for name in _ROUNDED_OTHERWISE):
                raise TraceError("it would exceed time_limit" if left <= 0 else "it would round differently")
            traced = TracedExecutor(planner, settings, stands_in=True)
            traced.run(request, is_rehearsal=True)
            if traced.whole.has_effects and not is_rehearsal:
                raise TraceError("it would repeat the side effects of the tape's try. Give wrap an example.")
        except RematError as error:
            logger.info("A trace cannot stand in: %s", error)
            return False
        logger.info("Only a trace meets the budget, and now stands in for %s", type(request.model).__name__)
        self._latest = self._traced = traced
        return True

    def __reduce__(self) -> Any:
        return Runner, (self._planner, self._settings)  # a copy plans again


@contextmanager
def _outermost() -> Iterator[None]:
    before, _running.is_set = getattr(_running, "is_set", False), True
    try:
        yield
    finally:
        _running.is_set = before


@contextmanager
def _attributes_restored(model: Model) -> Iterator[None]:
    lazy = torch.nn.modules.lazy.LazyModuleMixin
    modules = [] if model is None else [x for x in model.modules() if not isinstance(x, lazy)]
    before = [(x, dict(x)) for m in modules for x in (vars(m), tables_of(m)[2]) if isinstance(x, dict)]
    try:
        yield
    finally:
        for table, values in before:
            table.clear()
            table.update(values)
