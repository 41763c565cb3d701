"""Keeping a trace for each kind of call, and its graph at each size that has been planned for."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from remat_opt.errors import TraceError
from remat_opt.frontends.planner import Planner
from remat_opt.torch.planning import logger, showing
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.capture import Joint, capture
from remat_opt.torch.traced.effects import capture_guarded
from remat_opt.torch.traced.guards import Guards
from remat_opt.torch.traced.lowering import Lowered, lower
from remat_opt.torch.traced.overlap import require_apart
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.sizes import Axis, Sizes, Values, fixed_sizes
from remat_opt.torch.traced.step import Observer
from remat_opt.torch.traced.watch import Change

_MOST_TRACES = 32


@dataclass(eq=False)
class Fit:
    """A trace's graph for calls up to these sizes, with `extra` bytes set aside, and the programs for it."""

    values: Values
    extra: int
    lowered: Lowered
    programs: list[Program] = field(default_factory=list)

    def covers(self, values: Values, extra: int) -> bool:
        return (
            bool(extra) == bool(self.extra)
            and extra <= self.extra
            and all(a <= b for a, b in zip(values, self.values, strict=True))
        )


@dataclass(eq=False)
class Trace:
    key: tuple[Any, ...] | None
    joint: Joint
    guards: Guards | None
    changes: list[Change]  # to the Python state, which the step that it stands for would make
    forward: Callable[..., Any]  # held, since the key has only its identity
    modules: list[torch.nn.Module]
    fits: list[Fit] = field(default_factory=list)


class Traces:
    """`guarded=False` is for a graph that Dynamo hands over, and guards itself."""

    def __init__(self, planner: Planner, settings: Settings, *, guarded: bool) -> None:
        self._planner, self._settings, self._guarded = planner, settings, guarded
        self._traces: list[Trace] = []  # the latest used comes last

    def __iter__(self) -> Iterator[Trace]:
        return reversed(self._traces)

    def find(self, call: Call) -> tuple[Trace, Values]:
        key = call.key()
        trace, values = self._known(call, key) or self._new(call, key)
        require_apart(call, trace.joint, trace.joint.constants.values())
        self._traces = [*(other for other in self._traces if other is not trace), trace][-_MOST_TRACES:]
        return trace, values

    def fit(self, trace: Trace, call: Call, values: Values, extra: int) -> Fit:
        """The smallest known one that covers the call, or else a new one."""
        covering = [fit for fit in trace.fits if fit.covers(values, extra)]
        if covering:
            return min(covering, key=lambda fit: fit.lowered.graph.base_peak)
        trace.fits.append(Fit(values, extra, self.lower(trace, call, values, extra)))
        return trace.fits[-1]

    def lower(self, trace: Trace, call: Call, values: Values, extra: int) -> Lowered:
        joint, planner = trace.joint, self._planner
        sized = fixed_sizes(joint.module.graph, joint.sizes.bound_to(values)) if values else nullcontext()
        with showing(f"measuring {type(call.model).__name__}"), sized:
            return lower_call(
                joint, call, self._settings, extra=extra, pages=planner.pages, reorders=planner.reorders
            )

    def _known(self, call: Call, key: tuple[Any, ...]) -> tuple[Trace, Values] | None:
        reasons = []
        for trace in self:
            if trace.key == key and (values := trace.joint.sizes.values_for(call.tensors)) is not None:
                if (reason := trace.guards and trace.guards.broken()) is None:
                    return trace, values
                reasons.append(reason)
        if reasons:
            logger.info("Tracing again, since %s has changed", reasons[0])
        return None

    def _new(self, call: Call, key: tuple[Any, ...]) -> tuple[Trace, Values]:
        # An older trace would keep a removed layer, and its weights, alive.
        present = {id(module) for _, module in call.modules}
        self._traces = [trace for trace in self._traces if present.issuperset(map(id, trace.modules))]
        if varying := self._varying(call, key):
            with suppress(TraceError):  # code that cannot take a symbolic size may still take a number
                trace = self._capture(call, key, Sizes(call.tensors, varying))
                sizes = trace.joint.sizes
                values = sizes.values_for(call.tensors)
                if values is not None and not (trace.changes or sizes.orders.keys() & trace.joint.updates):
                    return trace, values
        return self._capture(call, key, Sizes(call.tensors)), ()

    def _varying(self, call: Call, key: tuple[Any, ...]) -> list[Axis]:
        """Symbols make a trace slow, which pays where they spare a compilation for each length."""
        if not self._settings.compile or self._planner.saved is not None:
            return []
        earlier = (trace.joint.sizes for trace in self if trace.key == key)
        return sorted(set().union(*(sizes.differences(call.tensors) for sizes in earlier)))

    def _capture(self, call: Call, key: tuple[Any, ...], sizes: Sizes) -> Trace:
        guards: Guards | None = None
        changes: list[Change] = []
        call.sizes, loss_only = sizes, self._settings.loss_only
        with showing(f"tracing {type(call.model).__name__}"):
            if self._guarded:
                joint, guards, changes = capture_guarded(call, loss_only=loss_only)
            else:
                joint = capture(call, Observer(), loss_only=loss_only)
        return Trace(key, joint, guards, changes, call.forward, [module for _, module in call.modules])


def lower_call(
    joint: Joint,
    call: Call,
    settings: Settings,
    *,
    extra: int = 0,
    pages: bool = False,
    reorders: bool = False,
) -> Lowered:
    has_values = not any(x.is_meta or is_fake(x) for x in call.tensors)
    return lower(
        joint,
        call,
        measured=has_values if settings.costs is None else settings.costs == "measure",
        reserve=extra + settings.reserved_bytes(sum(x.nbytes for x in call.trained)),
        pages=pages,
        reorders=reorders,
        fused=settings.compile,
    )
