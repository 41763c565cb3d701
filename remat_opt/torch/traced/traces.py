"""Keeping a trace for each kind of call, and its graph at each size that has been planned for."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from remat_opt.errors import TraceError
from remat_opt.frontends.planner import Planner
from remat_opt.torch.planning.solving import showing
from remat_opt.torch.private.tracing import is_fake
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.capture import Joint, capture
from remat_opt.torch.traced.lowering import Lowered, lower
from remat_opt.torch.traced.overlap import require_apart
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.sizes import Sizes, Values, fixed_sizes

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
    key: tuple[Any, ...]
    joint: Joint
    fits: list[Fit] = field(default_factory=list)


class Traces:
    """With `keeps_kernels`, a trace runs eager's own kernel wherever the tracer would rather use others."""

    def __init__(self, planner: Planner, settings: Settings, *, keeps_kernels: bool) -> None:
        self._planner, self._settings, self._keeps_kernels = planner, settings, keeps_kernels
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
        with showing(f"measuring {call.source.name}"), sized:
            return lower_call(
                joint, call, self._settings, extra=extra, pages=planner.pages, reorders=planner.reorders
            )

    def _known(self, call: Call, key: tuple[Any, ...]) -> tuple[Trace, Values] | None:
        found = ((x, x.joint.sizes.values_for(call.tensors)) for x in self if x.key == key)
        return next(((trace, values) for trace, values in found if values is not None), None)

    def _new(self, call: Call, key: tuple[Any, ...]) -> tuple[Trace, Values]:
        # Symbols make a trace slow, which pays where they spare a compilation for each length.
        if self._settings.compile and self._planner.saved is None and call.varying:
            with suppress(TraceError):  # code that cannot take a symbolic size may still take a number
                trace = self._capture(call, key, sizes := Sizes(call.tensors, call.varying))
                values = sizes.values_for(call.tensors)
                if values is not None and not sizes.orders.keys() & trace.joint.updates:
                    return trace, values
        return self._capture(call, key, Sizes(call.tensors)), ()

    def _capture(self, call: Call, key: tuple[Any, ...], sizes: Sizes) -> Trace:
        with showing(f"tracing {call.source.name}"):
            return Trace(
                key,
                capture(call, sizes, loss_only=self._settings.loss_only, keeps_kernels=self._keeps_kernels),
            )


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
