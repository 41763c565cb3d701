"""Running a new call aside, on the step's real values, to learn what it does and what it costs.

A trial comes before the call's real run and must leave no trace. It writes only to copies, it restores the
generators, and it is stopped before any other effect that reaches the dispatcher.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from remat_opt.torch.call_rules import with_tensors
from remat_opt.torch.conditions import Conditions, neutral
from remat_opt.torch.costs import Cost
from remat_opt.torch.generators import Seeds
from remat_opt.torch.measuring import Meter
from remat_opt.torch.private.autograd import OWN_OPTIONS
from remat_opt.torch.private.modes import DispatchMode
from remat_opt.torch.private.tensors import changes_of, is_plain
from remat_opt.torch.runtime.interpreter import outputs_of, writable
from remat_opt.torch.seals import are_equal, checksum
from remat_opt.torch.tape.side_effects import PythonState
from remat_opt.torch.tape.traits import Inspector, Traits, Untriable
from remat_opt.torch.tensors import plain_tensors, span_of, storage_bytes, tensors_in

# A call is opened if autograd saves this many values inside it, each at least half as large as its result.
_MOST_HIDDEN = 3
_ROUNDING = 0.05  # of a result's norm, which atomics in half precision stay under


class _Saved(NamedTuple):
    birth: int | None  # which of the call's own values it is
    size: int
    cast: tuple[int, torch.dtype] | None


class _Counter(DispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: torch.device("meta") if name == "device" else x for name, x in (kwargs or {}).items()}
        result = func(*args, **kwargs)
        is_copy = not func.is_view and all(x.is_meta for x in tensors_in(args))
        self.bytes += is_copy * sum(x.nbytes for x in tensors_in(result))
        return result


@dataclass
class Trial:
    func: Any
    custom: Any  # the class, for a custom autograd function
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    tensors: Sequence[torch.Tensor]
    may_copy: Sequence[bool]  # by tensor: whether there is room for a copy of it
    device: torch.device
    has_grad: bool
    autocast: torch.dtype | None
    is_below: bool  # it is an operator, below autograd
    estimate: float = 0.0  # seconds, once it has been inspected
    _dirty: Sequence[int] = ()  # the tensors that its latest run declared to be written

    def traits(self) -> Traits:
        """A call that cannot be tried is opened."""
        state, seeds = PythonState(self.custom, self.args, self.kwargs), Seeds(self.device, everything=True)
        with neutral(), self._own_generators(), seeds.replayed(), ExitStack() as stack:
            stack.callback(state.restore)
            traits, moved = self._inspected(), seeds.moved()
            if state.has_changed() or traits.is_opened:
                return Traits(is_opened=True)
            traits.draws, traits.draws_elsewhere = traits.draws or bool(moved), bool(moved - {"own"})
            if traits.is_custom and traits.may_rerun:
                traits.draws = True  # it may draw in a later step, as after a warm-up
                self._repeat(traits, seeds)
            return traits

    def cost(self, traits: Traits, meter: Meter) -> Cost:
        old = {id(x.untyped_storage()) for x in self.tensors}
        is_masked = traits.selects and not (traits.is_custom or traits.written)
        is_masked = is_masked and any(x.dtype == torch.bool for x in self.tensors)

        def prepare() -> Callable[[], Any]:
            tensors = self._stand_ins(traits.written)
            if is_masked:  # at its worst, since other steps select other elements
                tensors = [torch.ones_like(x) if x.dtype == torch.bool else x for x in tensors]
            old.update(id(x.untyped_storage()) for x in tensors)
            return lambda: self._run(tensors, has_history=traits.needs_history or bool(traits.casts))

        def new_bytes(outputs: list[Any]) -> int:
            made = {id(x.untyped_storage()): x for x in plain_tensors(outputs) if x.device == self.device}
            return sum(storage_bytes(x) for key, x in made.items() if key not in old)

        with self._own_generators():
            seconds, peak, size, launch = meter.measure(traits.name, prepare, new_bytes)
        size *= not is_masked  # its slot has the size that it really got
        return Cost(seconds, max(0, peak - size), [size], None, launch)

    def likely_bytes(self) -> int:
        """All that its operators make, as told by a run with no values. Failing that, a guess."""
        counter = _Counter()
        try:
            if self.custom is None:
                seeds = Seeds(self.device, everything=True)
                with neutral(), self._own_generators(), seeds.replayed(), torch.device("meta"), counter:
                    self._run([x.data.to("meta") for x in self.tensors], has_history=False)
                return counter.bytes
        except Exception:  # its sizes depend on its values, or it has no such kernel
            pass
        return _MOST_HIDDEN * sum(x.nbytes for x in self.tensors)

    def agrees_across_threads(self) -> bool:
        """Each thread tunes cuDNN by itself, and reruns are on autograd's. This also tunes that one early."""

        def checksums(_: Any = None) -> None:
            runs.append([*map(checksum, plain_tensors(self._run(self._stand_ins(()), has_history=False)))])

        runs: list[list[Any]] = []
        with neutral(), torch.enable_grad(), torch.autograd.set_multithreading_enabled(True):
            checksums()
            anchor = torch.zeros((), device=self.device, requires_grad=True) + 1
            anchor.register_hook(checksums)
            anchor.backward()
        return all(map(are_equal, *runs))

    def _own_generators(self) -> ExitStack:
        stack = ExitStack()
        for x in (*self.args, *self.kwargs.values()):
            if type(x) is torch.Generator:
                stack.enter_context(Seeds(self.device, x).replayed())
        return stack

    def _stand_ins(self, copied: Sequence[int]) -> list[torch.Tensor]:
        return [_copy_of(x) if i in copied else x.data for i, x in enumerate(self.tensors)]

    def _run(self, tensors: list[torch.Tensor], *, has_history: bool, **note: Any) -> list[Any]:
        if has_history:
            pairs = zip(tensors, self.tensors, strict=True)
            tensors = [writable(x.data.requires_grad_(real.requires_grad)) for x, real in pairs]
        autocast = self.autocast and (self.device.type, self.autocast)
        conditions = Conditions(self.has_grad and (has_history or self.is_below), autocast, None, (), [])
        args, kwargs = with_tensors(self.args, self.kwargs, iter(tensors))
        versions = [*map(changes_of, tensors)]
        outputs = outputs_of(self.func, args, kwargs, conditions, has_history=has_history, **note)
        self._dirty = [i for i, x in enumerate(tensors) if changes_of(x) != versions[i]]
        return outputs

    def _inspect(self, written: list[int], *, has_history: bool) -> tuple[Inspector, list[Any]]:
        """A custom kernel may write through any pointer, so it gets copies, which are then compared."""
        namespace = getattr(self.func, "namespace", "aten")
        is_foreign = self.custom is not None and not hasattr(self.custom, OWN_OPTIONS)
        is_opaque = is_foreign or namespace not in ("aten", "remat_opt")
        tensors = self._stand_ins(range(len(self.tensors)) if is_opaque else written)
        is_compiled = getattr(self.custom, "__name__", "") == "CompiledFunction"
        inspector = Inspector(tensors, written, is_trusted=is_compiled)

        def note(x: torch.Tensor) -> _Saved:
            key = id(x.untyped_storage()) if is_plain(x) else 0
            return _Saved(inspector.births.get(key), x.numel() * x.element_size(), inspector.casts.get(key))

        with inspector:
            outputs = self._run(tensors, has_history=has_history, note=note)
        for i, pair in enumerate(zip(tensors, self.tensors, strict=True)) if is_opaque else ():
            is_same = i not in self._dirty and torch.equal(*(span_of(x).view(torch.uint8) for x in pair))
            if i not in written and not is_same:
                raise Untriable(i)
        return inspector, outputs

    def _inspected(self) -> Traits:
        has_history = self.has_grad and not self.is_below and any(x.requires_grad for x in self.tensors)
        written: list[int] = []
        while True:
            try:
                inspector, outputs = self._inspect(written, has_history=has_history)
                break
            except Untriable as stop:
                position = stop.written
            if position is None or not self._may_swap(position, written):
                return Traits(is_opened=True)
            written.append(position)
        saved = [x for x in outputs if type(x) is _Saved]
        outputs = [x for x in outputs if isinstance(x, torch.Tensor)]
        if not all(map(is_plain, outputs)):
            return Traits(is_opened=True)
        returned = {None, *(inspector.births.get(id(x.untyped_storage())) for x in outputs)}
        usual = max([x.nbytes for x in (*self.tensors[:1], *outputs[:1])], default=0)
        del outputs
        traits, self.estimate = inspector.traits(self.tensors, self.device), inspector.seconds
        traits.written, traits.name = sorted(written), getattr(self.custom, "__name__", traits.name)
        is_opaque = traits.is_custom or self.custom is not None
        if hasattr(self.custom, OWN_OPTIONS):
            traits.name, traits.kernels, traits.is_custom = "fused", "fused", False
        else:
            traits.is_custom = is_opaque
        traits.takes_pointers |= is_opaque
        traits.has_results = bool(saved) or len(returned) > 1 or is_opaque
        inner = {i: x for i, x in enumerate(saved) if x.birth not in returned}
        if self.autocast and self.custom is None:
            traits.casts = {i: x.cast for i, x in inner.items() if x.cast and x.cast[1] == self.autocast}
            traits.cached_casts = sorted(inspector.cast_arguments - {x for x, _ in traits.casts.values()})
        hidden = {x.birth: x.size for i, x in inner.items() if i not in traits.casts}
        # Writes to parts, as in a recurrent cell, would each be one more value of the whole storage.
        may_open = self.custom is None and not inspector.writes_parts
        if may_open and sum(2 * size >= usual for size in hidden.values()) >= _MOST_HIDDEN:
            return Traits(is_opened=True)
        traits.needs_history = has_history and (
            bool(hidden or self.custom) or self._inspect(written, has_history=False)[0].work != inspector.work
        )
        return traits

    def _may_swap(self, position: int, others: list[int]) -> bool:
        """A rerun swaps a written tensor for a copy, which takes it to stand once, and in no list.

        An operator may also read another part of its storage, as a recurrent cell's gates do.
        """
        tensor, values = self.tensors[position], (*self.args, *self.kwargs.values())
        aliases = [i for i, x in enumerate(self.tensors) if x.untyped_storage() is tensor.untyped_storage()]
        is_alone = len(aliases) == 1 or (self.is_below and not set(aliases).intersection(others))
        is_alone = is_alone and sum(x is tensor for x in self.tensors) == 1
        is_direct = any(x is tensor for x in values)
        return self.may_copy[position] and is_alone and is_direct and tensor.numel() > 0

    def _repeat(self, traits: Traits, seeds: Seeds) -> None:
        """Find the outputs of a custom kernel that differ between runs, as by atomics or left unwritten."""

        def outputs() -> list[torch.Tensor | None]:
            tensors = self._stand_ins(traits.written)
            with seeds.replayed():
                made = [tensors[i] for i in traits.written] + self._run(
                    tensors, has_history=traits.needs_history
                )
            return [x if isinstance(x, torch.Tensor) and is_plain(x) else None for x in made]

        first, second = ([None if x is None else checksum(x) for x in outputs()] for _ in range(2))
        pairs = enumerate(zip(first, second, strict=True))
        traits.varying = frozenset(i for i, pair in pairs if not are_equal(*pair))
        traits.has_state = bool(traits.varying) and _drifts(outputs)


def _drifts(outputs: Callable[[], list[Any]]) -> bool:
    """Whether results differ by more than rounding, with memory that is left unwritten set to NaN."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        runs = [[x.float().nan_to_num() for x in _floats(outputs())] for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warns)
    pairs = zip(*runs, strict=True)
    return any(a.shape == b.shape and (a - b).norm() > _ROUNDING * a.norm() for a, b in pairs)


def _floats(outputs: list[Any]) -> list[torch.Tensor]:
    return [x for x in plain_tensors(outputs) if x.is_floating_point()]


def _copy_of(x: torch.Tensor) -> torch.Tensor:
    return span_of(x).clone().as_strided(x.shape, x.stride())
