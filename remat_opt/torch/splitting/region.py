"""Widening products of one input that have not been run, and what has been done to their results since."""

import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Parameter

from remat_opt._support.units import format_bytes
from remat_opt.errors import BudgetWarning, TraceError
from remat_opt.torch.private.autograd import top_hooks
from remat_opt.torch.private.modes import Modes, unrecorded
from remat_opt.torch.private.tensors import changes_of
from remat_opt.torch.seals import Seal
from remat_opt.torch.splitting.policy import Policy
from remat_opt.torch.splitting.products import Product, autocast_of, has_other_hooks, other_dispatch_modes
from remat_opt.torch.splitting.steps import PRODUCTS, Step, evaluate, leading_to

_HOW_TO_SPLIT = "To have the loss split, give them to cross_entropy alone, which can also smooth labels."


class Seals:
    """Fused optimizers and writes through `.data` move no version."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        with unrecorded():
            self._seals = [(x, Seal(x)) for x in tensors]

    def are_broken(self) -> bool:
        with unrecorded():
            return any(seal.is_broken(x) for x, seal in self._seals)


@dataclass(eq=False)
class Value:
    """What one deferred tensor stands for."""

    region: "Region"
    index: int  # of its step
    shape: tuple[int, ...]
    axis: int  # the wide one
    rows: torch.Tensor  # the region's input, with its rows picked and ordered as this value's
    is_shared: bool = False  # in eager, another tensor may view its memory
    tensor: torch.Tensor = None  # once the region has been read
    version: int = 0

    def __post_init__(self) -> None:
        self.region.values.add(self)

    @property
    def step(self) -> Step:
        return self.region.steps[self.index]


class Region:
    """Once any of its values is read, all that are alive are computed, and they are eager's from then on."""

    def __init__(self, rows: torch.Tensor, policy: Policy, *, may_be_chain: bool) -> None:
        self.input, self.policy, self.may_be_chain, self.tied = rows, policy, may_be_chain, policy.tied
        self.values: weakref.WeakSet[Value] = weakref.WeakSet()
        self.steps: list[Step] = []
        self.operands: list[Sequence[torch.Tensor]] = []  # by step
        self._calls: list[tuple[Callable[..., Any], torch.dtype | None]] = []  # as eager makes them
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._hooks, self._seals, self._logits_bytes, self._overrun = top_hooks(), Seals(()), 0, 0
        self._is_inference, self.has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self.is_open = self.is_head = True
        self.is_read = self.has_run_in_chunks = False
        self.is_bypassed = False  # by a custom function, or other code that goes round `__torch_function__`
        self.is_altered = False  # a value has been written in place, or may have a hook
        self.add(Step("input", [], rows.dtype, rows.shape[-1], 1), lambda x: x, [rows])

    def add(self, step: Step, call: Callable[..., Any], operands: Sequence[torch.Tensor] = ()) -> int:
        """`call` takes the whole values of the step's sources, and its operands."""
        self.steps.append(step)
        self.operands.append(operands)
        self._calls.append((call, autocast_of(self.input.device)))
        self._versions += [(x, changes_of(x)) for x in operands]
        return len(self.steps) - 1

    def may_widen(self, rows: torch.Tensor) -> bool:
        return rows is self.input and self.may_be_chain and not (self.is_bypassed or self.has_run_in_chunks)

    def widen(self, product: Product, logits_bytes: int) -> Value:
        linear, shape = torch.nn.functional.linear, (*self.input.shape[:-1], product.results)
        call = linear if product.function == "linear" else lambda x, weight, b: torch.addmm(b, x, weight)
        self._logits_bytes += logits_bytes
        self.policy.avoided += logits_bytes
        if not (logits_bytes and self.is_head):
            self.rule_out_head()
        return Value(
            self, self.add(product.step(0), call, product.weights), shape, len(shape) - 1, self.input
        )

    def rule_out_head(self) -> None:
        self.policy.avoided -= self._logits_bytes
        self.is_head, self._logits_bytes = False, 0

    def close(self, reader: str, written: Any = None) -> None:
        """Before a call that is not its own. Logits wait for their loss, and a chain is computed now."""
        self.is_open = False
        may_wait = self.is_head and not any(written is x for x, _ in self._versions)
        if not (may_wait or self.has_run_in_chunks):
            self.read(reader)
        elif self.values:  # on an accelerator a seal is a mark, which the tape needs for its own values
            self._seals = Seals(x for x, _ in self._versions if x.is_cpu or isinstance(x, Parameter))

    def finish(self) -> None:
        """As the call ends. A chain's values, and logits that fit, are computed before weights change."""
        fits = not self.policy.is_trained and self._logits_bytes <= (self.policy.room or 0)
        if (
            (not self.is_head or (fits and not self.has_run_in_chunks))
            and self.values
            and not self._has_changed()
        ):
            self.read("")
        if self.policy.room is not None and self._logits_bytes > self.policy.room:
            self._overrun = self._logits_bytes
        self._hooks = None

    def _has_changed(self) -> bool:
        with unrecorded():
            return any(changes_of(x) != version for x, version in self._versions) or self._seals.are_broken()

    def require_unchanged(self) -> None:
        if self._has_changed():
            what = "The logits were" if self.is_head else "A wide layer's results were"
            raise TraceError(
                f"{what} never computed whole, to keep the budget, and the weights or the input that they "
                "come from have changed since. Read them before the optimizer's step, or pass split=False."
            )

    def computed(self, ends: Collection[int], operands: Mapping[int, Any] | None = None) -> dict[int, Any]:
        """Whole, by the calls that eager would have made. `operands` take the place of the steps' own."""
        self.require_unchanged()

        def run(index: int, sources: list[Any]) -> Any:
            call, autocast = self._calls[index]
            with torch.autocast(self.input.device.type, autocast, autocast is not None):
                return call(*sources, *(operands or self.operands)[index])

        # The caller's modes and the catcher have seen these calls already, or began after them.
        ours, others = Modes.without_callers(), other_dispatch_modes()
        recorders = [x for x in ours.function if not type(x).__module__.startswith(__package__)]
        with Modes(recorders, [x for x in ours.dispatch if x not in others]).in_force():
            return evaluate(leading_to(self.steps, ends), ends, run)

    def read(self, reader: str) -> None:
        if self.is_read:
            return
        if values := list(self.values):
            own = torch.autograd.graph.saved_tensors_hooks(*self._hooks or (torch.detach, lambda x: x))
            # A checkpoint that reads a value must not take these calls for its own.
            with (
                torch.inference_mode(self._is_inference),
                torch.set_grad_enabled(self.has_grad),
                own if has_other_hooks() else nullcontext(),
            ):
                tensors = self.computed({x.index for x in values})
            for value in values:
                value.tensor, value.rows = tensors[value.index], self.input
                value.version = changes_of(value.tensor)
            self._report(reader)
        self.is_read, self.is_open = True, False
        self.rule_out_head()

    def _report(self, reader: str) -> None:
        if self._overrun:
            remedy = "Pass split=False to have it cover them." if self.has_run_in_chunks else _HOW_TO_SPLIT
            warnings.warn(
                f"`{reader}` computes {format_bytes(self._overrun)} of logits outside the wrapped call, more "
                f"than the budget leaves, and a gradient through them takes several times that. {remedy}",
                BudgetWarning,
                stacklevel=1,
            )
        if reader in ("", *PRODUCTS):
            return
        if self.is_head and self.steps[1].width not in (self.policy.widths or ()):
            self.policy.obstacle = f"The logits had to be computed whole for `{reader}`. {_HOW_TO_SPLIT}"
        elif (
            self.may_be_chain and self.steps[-1].function not in PRODUCTS
        ):  # or nothing says that it is an MLP
            self.policy.obstacle = self.policy.obstacle or (
                f"A wide layer had to be computed whole for `{reader}`. To have it split, keep only "
                "activations and arithmetic between its two products."
            )

    def notice_writes(self) -> None:
        self.is_altered |= self.is_read and any(changes_of(x.tensor) != x.version for x in self.values)

    def bypass(self) -> None:
        """A custom function holds its values out of the plan's reach, so later steps leave a chain alone."""
        self.is_bypassed = True
        if self.may_be_chain:
            self.policy.refused.update(id(x) for x, _ in self._versions if isinstance(x, Parameter))
        self.notice_writes()
