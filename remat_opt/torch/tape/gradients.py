"""What one node of the backward pass allocates: measured by itself, seen as it runs, or estimated."""

import math
import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from remat_opt.core.graph.roofline import LAUNCH_SECONDS, estimate_seconds
from remat_opt.errors import NoPlanError
from remat_opt.torch.costs import Cost
from remat_opt.torch.devices import block_bytes
from remat_opt.torch.measuring import Meter, Run, peak_since, start_peak
from remat_opt.torch.private.autograd import OWN_OPTIONS, OWN_TENSORS, saved_options
from remat_opt.torch.private.modes import DispatchMode, unseen_by_dynamo
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.signatures import Signature, dense_strides, strides_like
from remat_opt.torch.tape.autograd_graph import Node
from remat_opt.torch.tensors import Layout, flat, plain_tensors, resident_bytes, storage_bytes

Gradients = Sequence[torch.Tensor | None]

_MOST_SLOWDOWN = 100  # over a roofline


class NodeCall(NamedTuple):
    """A node with the layouts of its gradients. `outgoing` are dense, since only their shapes are known."""

    name: str
    options: tuple[Any, ...]
    incoming: tuple[Layout | None, ...]
    saved: tuple[Layout | None, ...]
    outgoing: tuple[Layout | None, ...]

    @property
    def signature(self) -> Signature:
        return Signature.of(self.name, self[1:])

    @property
    def sizes(self) -> list[int]:
        layouts = (*self.incoming, *self.saved, *self.outgoing)
        return [x.extent * x.dtype.itemsize for x in layouts if x is not None]


class NodeCost(NamedTuple):
    """A gradient's source is a position in `sizes` or, from -1 down, the incoming gradient that it views."""

    seconds: float
    launch: float
    workspace: int
    sizes: list[int]
    gradients: list[tuple[int, Layout] | None]


def options_of(node: Node) -> tuple[Any, ...]:
    """The plain values that it saved, such as an axis."""
    return tuple(map(_plain, saved_options(node))) or getattr(node, OWN_OPTIONS, ())


def _plain(value: Any) -> Any:
    if type(value) is int:
        return value - 2**64 if value >= 2**63 else value  # a negative axis arrives unsigned
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return value if type(value) in (bool, float, str) else None


def has_no_effects(node: Node) -> bool:
    """Only PyTorch's own formulas and ours are known to have none, and so may run an extra time."""
    if hasattr(node, OWN_OPTIONS):
        return True
    return not isinstance(node, torch.autograd.function.BackwardCFunction) and "CppNode" not in node.name()


def resolve(call: NodeCall, cost: Cost, device: torch.device) -> NodeCost:
    """A measurement, which may be of other sizes, for this call."""
    sizes = [0] * len(cost.sizes)
    gradients: list[tuple[int, Layout] | None] = []
    for wanted, found in zip(call.outgoing, cost.gradients, strict=True):
        if wanted is None or found is None:
            gradients.append(None)
            continue
        source, shape, strides = found
        gradients.append((source, wanted._replace(strides=strides_like(wanted.shape, shape, strides))))
        if source >= 0 and wanted.device == device:
            scaled = -(-cost.sizes[source] * math.prod(wanted.shape) // max(1, math.prod(shape)))
            sizes[source] = max(sizes[source], scaled)
    return NodeCost(cost.seconds, cost.launch, cost.workspace, sizes, gradients)


def estimate(call: NodeCall) -> Cost:
    """A node that saved nothing is taken to return views of gradients of the same size."""
    sizes: list[int] = []
    gradients: list[Any] = []
    alike = {(math.prod(x.shape), x.dtype): -1 - i for i, x in enumerate(call.incoming) if x is not None}
    for wanted in call.outgoing:
        if wanted is None:
            gradients.append(None)
            continue
        source = None if call.saved else alike.get((math.prod(wanted.shape), wanted.dtype))
        if source is None:
            source = len(sizes)
            sizes.append(block_bytes(wanted.extent * wanted.dtype.itemsize, wanted.device))
        gradients.append([source, wanted.shape, wanted.strides])
    return Cost(LAUNCH_SECONDS + estimate_seconds(0, sum(call.sizes) * bool(sizes)), 0, sizes, gradients)


def measure(node: Node, call: NodeCall, meter: Meter) -> Cost | None:
    """Run the node on made-up gradients. None where it refuses them."""

    def prepare() -> Run:
        incoming = [None if x is None else x.made_up() for x in call.incoming]

        def run() -> Any:
            backward = node.apply if hasattr(node, OWN_OPTIONS) else node
            every = flat(backward(*incoming))
            made = [every[i] for i in getattr(node, OWN_TENSORS, range(len(call.outgoing)))]
            for position, wanted in enumerate(call.outgoing):  # as the engine does, to undo a broadcast
                if wanted is not None and made[position] is not None and is_plain(made[position]):
                    made[position] = made[position].sum_to_size(wanted.shape).to(wanted.dtype)
            return made, incoming

        return run

    try:
        seconds, peak, (sizes, gradients), launch = meter.measure(call.name, prepare, partial(_summary, call))
    except NoPlanError:
        raise
    except Exception:
        return None
    return Cost(seconds, max(0, peak - sum(sizes)), sizes, gradients, launch)


def _summary(call: NodeCall, tensors: tuple[Gradients, Gradients]) -> tuple[list[int], list[Any]]:
    made, incoming = tensors
    given = [(i, x.untyped_storage()) for i, x in enumerate(incoming) if x is not None and is_plain(x)]
    sources = {id(storage): -1 - i for i, storage in given if call.incoming[i] is not None}
    sizes: list[int] = []
    gradients: list[Any] = []
    for wanted, tensor in zip(call.outgoing, made, strict=True):
        if wanted is None or tensor is None:
            gradients.append(None)
            continue
        plain = is_plain(tensor)
        source = sources.setdefault(id(tensor.untyped_storage()) if plain else id(tensor), len(sizes))
        if source == len(sizes):
            sizes.append(storage_bytes(tensor) if plain else resident_bytes(tensor, tensor.device))
        gradients.append([source, wanted.shape, tensor.stride() if plain else dense_strides(wanted.shape)])
    return sizes, gradients


class Observer(DispatchMode):
    """Counts what a node allocates during the real backward pass, between its two hooks."""

    def __init__(self, call: NodeCall, device: torch.device) -> None:
        super().__init__()
        self._call, self._device = call, device
        self._live: dict[int, weakref.finalize] = {}
        self._bytes = self._peak = 0
        self._before = 0 if device.type == "cpu" else start_peak(device)
        self._started = _now(device)

    @unseen_by_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        known = _storages([args, list((kwargs or {}).values())])
        for key, tensor in _storages(result).items():
            if key not in known and key not in self._live:
                size = storage_bytes(tensor)
                self._live[key] = weakref.finalize(tensor.untyped_storage(), self._freed, key, size)
                self._bytes += size
        self._peak = max(self._peak, self._bytes)
        return result

    def _freed(self, key: int, size: int) -> None:
        del self._live[key]
        self._bytes -= size

    def finish(self, made: Gradients, incoming: Gradients) -> Cost:
        for finalizer in list(self._live.values()):
            finalizer.detach()
        sizes, gradients = _summary(self._call, (made, incoming))
        seconds, peak = _now(self._device) - self._started, self._peak
        if self._device.type != "cpu":
            peak = peak_since(self._before, self._device)
        elif "Compiled" in self._call.name:  # it allocates past the dispatcher, about as much as it saved
            peak = max(peak, sum(sizes) + sum(x.extent * x.dtype.itemsize for x in self._call.saved if x))
        # A first run also compiles and tunes, so its time says little.
        seconds = min(seconds, _MOST_SLOWDOWN * estimate(self._call).seconds)
        return Cost(seconds, max(0, peak - sum(sizes)), sizes, gradients)


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _storages(values: Any) -> dict[int, torch.Tensor]:
    return {id(x.untyped_storage()): x for x in plain_tensors(values)}
