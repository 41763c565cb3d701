"""Choosing the executor for each call."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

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
from remat_opt.torch.traced.executor import TracedExecutor
from remat_opt.torch.traced.origins import USE_THE_TAPE
from remat_opt.torch.traced.whole import is_capturing

Forward = Callable[..., Any]
Arguments = tuple[Sequence[Any], Mapping[str, Any]]

_UNTRACED_KERNELS = ("rnn", "fused_lstm", "fused_gru", "cudnn_batch_norm", "miopen_batch_norm")
_SECONDS_TO_TRACE_A_CALL = 0.01  # with its gradient, at the least

_running = threading.local()  # a wrapped call inside another comes under the outer budget


class Runner:
    """The tape, unless the options need a trace or only a trace fits. `model` is None for a function."""

    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner, self._settings = planner, settings
        self._tape = TapeExecutor(planner, settings)
        given = planner.options.get("warm_start") if planner.saved is None else planner.saved.schedule or ()
        # The tape may leave its plan, and so could break a constraint.
        saved = () if planner.saved is None else planner.saved.constraints
        is_constrained = bool(planner.options.get("constraints")) or any(x != GRADIENTS_STAY for x in saved)
        self.needs_trace = (
            planner.reorders or is_constrained or (given is not None and not is_tape_plan(given))
        )
        self._traced = TracedExecutor(planner, settings)
        self._latest: TapeExecutor | TracedExecutor = self._tape
        self._compiles = settings.compile
        if settings.compile:
            settings.require_traceable()

    @property
    def plan(self) -> Result | None:
        return self._latest.plan

    @property
    def graph(self) -> Graph | None:
        return self._latest.graph

    def prepare(
        self, model: torch.nn.Module | None, forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Plan for an example, and leave the model as it was."""
        with _outermost(), torch.enable_grad():
            if self._is_traced(model):
                self._latest = self._traced
                self._traced.prepare(model, forward, args, kwargs)
                return
            if self._compiles:
                try:
                    self._latest = self._traced
                    return self._traced.prepare(model, forward, args, kwargs)
                except (TraceError, NoPlanError) as error:
                    self._stop_compiling(error)
            try:
                with _attributes_restored(model):
                    self._tape.run(model, forward, args, kwargs, is_rehearsal=True)
            except TapeFailure as failure:
                self._turn_to_trace(model, forward, (args, kwargs), failure)
            if self.plan is None:
                raise TraceError(
                    "Nothing that the model returns needs a gradient. Unfreeze it, or call it under no_grad."
                )

    def run(
        self, model: torch.nn.Module | None, forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if is_capturing():
                return forward(*args, **kwargs)
            return torch.compiler.disable(self.run)(model, forward, args, kwargs)
        if not torch.is_grad_enabled() or getattr(_running, "is_set", False) or is_capturing():
            return forward(*args, **kwargs)
        with _outermost():
            if self._is_traced(model):
                self._latest = self._traced
                return self._traced.run(model, forward, args, kwargs)
            if self._compiles:
                try:
                    self._latest = self._traced
                    return self._traced.run(model, forward, args, kwargs)
                except (TraceError, NoPlanError) as error:
                    self._stop_compiling(error)
            if self._latest is self._traced:
                try:
                    return self._traced.run(model, forward, args, kwargs)
                except TraceError:
                    self._latest = self._tape
            try:
                return self._tape.run(model, forward, args, kwargs)
            except TapeFailure as error:
                failure = error.with_traceback(None)
            self._turn_to_trace(model, forward, (args, kwargs), failure)
            budget = self._traced.plan and self._traced.plan.budget
            if budget and failure.forward_peak > budget:
                warn(
                    f"The first forward pass went {format_bytes(failure.forward_peak - budget)} over the "
                    "budget, which only a trace can meet. Give wrap an example, to trace before it."
                )
            return self._traced.run(model, forward, args, kwargs)

    def _stop_compiling(self, cause: RematError) -> None:
        """The budget comes first, and the tape keeps it for more models and at smaller sizes."""
        reason = "No compiled plan fits the budget." if isinstance(cause, NoPlanError) else str(cause)
        warn(f"The model runs uncompiled from here on. {reason.replace(f', or {USE_THE_TAPE}', '')}")
        self._compiles, self._latest = False, self._tape

    def _is_traced(self, model: torch.nn.Module | None) -> bool:
        if model is None and (self.needs_trace or self._compiles):
            raise OptionError(
                "Reordering, compile=True and a traced graph's plan need a module. Put the function in one's "
                "forward."
            )
        parameter = None if model is None else next(model.parameters(), None)
        has_no_values = parameter is not None and (parameter.is_meta or isinstance(parameter, FakeTensor))
        if self.needs_trace or has_no_values:
            self._settings.require_traceable()
        return self.needs_trace or has_no_values

    def _turn_to_trace(
        self, model: torch.nn.Module | None, forward: Forward, arguments: Arguments, failure: TapeFailure
    ) -> None:
        """A trace can also evict the model's own variables, and rerun parts of the backward pass.

        It takes over only in a first step, and only where it gives eager's bits and can be had in time.
        """
        # A trace holds the logits whole and all the gradients, so it cannot beat a tape that does not.
        has_chance = not (failure.was_split or self._settings.optimizer_in_backward or self._settings.compile)
        if (
            model is not None
            and failure.is_undone
            and self._tape.plan is None
            and has_chance
            and self._may_stand_in(failure.kernels)
        ):
            try:
                self._traced = TracedExecutor(self._planner, self._settings, stands_in=True)
                self._traced.prepare(model, forward, *arguments)
            except NoPlanError:
                pass
            except RematError as error:
                logger.info("A trace cannot stand in: %s", error)
            else:
                logger.info("Only a trace meets the budget, and now stands in for %s", type(model).__name__)
                self._latest = self._traced
                return
        raise self._tape.error_for(failure) from None

    def _may_stand_in(self, kernels: list[str]) -> bool:
        if any(name in kernel for kernel in kernels for name in _UNTRACED_KERNELS):
            logger.info(
                "A trace cannot stand in: it would run other kernels than eager, which round differently"
            )
            return False
        return bool(
            len(kernels) * _SECONDS_TO_TRACE_A_CALL <= (self._planner.options.get("time_limit") or math.inf)
        )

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
def _attributes_restored(model: torch.nn.Module | None) -> Iterator[None]:
    modules = [] if model is None else model.modules()
    lazy = torch.nn.modules.lazy.LazyModuleMixin
    tables = [
        x for module in modules if not isinstance(module, lazy) for x in (vars(module), tables_of(module)[2])
    ]
    before = [(table, dict(table)) for table in tables if isinstance(table, dict)]
    try:
        yield
    finally:
        for table, values in before:
            table.clear()
            table.update(values)
