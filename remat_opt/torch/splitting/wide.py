"""The tensor that stands for a wide value inside a chain."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.private.autograd import (
    RESET_HOOKS,
)
from remat_opt.torch.private.modes import (
    without_function_modes,
    without_subclasses,
)
from remat_opt.torch.private.operators import schema_of
from remat_opt.torch.private.tensors import make_wrapper, trees, version_of
from remat_opt.torch.splitting.chain import Chain, Member
from remat_opt.torch.splitting.chain_kernel import whole_gradients
from remat_opt.torch.splitting.links import operands_of
from remat_opt.torch.splitting.logits import DESCRIPTIONS, DeferredLogits, differentiated_by

_NODE = torch.Tensor.grad_fn.__get__


class DeferredWide(torch.Tensor):
    """The catcher notes row-wise steps on it. Whatever reaches it here computes it, as eager would."""

    _member: Member

    @staticmethod
    def of(chain: Chain, index: int, shape: Sequence[int]) -> "DeferredWide":
        operands = (chain.operands[x] for x in operands_of(chain.links, index))
        tensor: DeferredWide = _Deferred.apply(chain.member(index), shape, *operands)
        return tensor

    def become(self, index: int) -> None:
        """For a step in place."""
        with without_subclasses():
            node: Any = self.grad_fn
        self._member.index = index
        if node is not None:
            node.index = index

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_described = func in DESCRIPTIONS and isinstance(args[0], cls) and not args[0]._member.chain.is_read
        if (
            is_described
            or func == RESET_HOOKS
            or not any(isinstance(x, cls) for x in trees.tree_leaves((args, kwargs)))
        ):
            with without_subclasses():
                return func(*args, **kwargs)
        for member in (x._member for x in differentiated_by(func, args, kwargs) if isinstance(x, cls)):
            if member.index in member.chain.split_links:
                raise TraceError(
                    "A wide layer was run in chunks, so the values inside it get no gradient. Pass "
                    "split=False to see one."
                )
            # Once a custom function has saved it, the tape itself asks for its node.
            member.chain.is_altered |= func != _NODE or not member.chain.is_bypassed
        if not torch.is_grad_enabled() and func not in DESCRIPTIONS:  # as in a custom function
            for tensor in (x for x in trees.tree_leaves((args, kwargs)) if isinstance(x, cls)):
                tensor._member.chain.is_bypassed = True
        args, kwargs = trees.tree_map_only(cls, _computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Code that goes round `__torch_function__` gets the values, and its gradient reaches `_Deferred`."""
        if schema_of(func).is_mutable:
            written = (x.alias_info is not None and x.alias_info.is_write for x in schema_of(func).arguments)
            changed = [x for x, is_written in zip(args, written, strict=False) if is_written]
            if any(isinstance(x, cls) for x in trees.tree_leaves((changed, kwargs))):
                raise _written_unseen()
        with without_function_modes():
            args, kwargs = trees.tree_map_only(cls, _without_history, (args, kwargs or {}))
            return func(*args, **kwargs)


def gradient_target(tensor: torch.Tensor) -> torch.Tensor:
    """Where the gradient of a tensor that a step returns will arrive."""
    if isinstance(tensor, DeferredWide):
        member = tensor._member
        tensor = member.chain.operands[0] if member.value is None else member.value
    return tensor.gradient_target() if isinstance(tensor, DeferredLogits) else tensor


def _computed(tensor: DeferredWide) -> torch.Tensor:
    member = tensor._member
    with without_subclasses():
        if version_of(tensor):  # its history has moved on, and that of the value has not
            raise _written_unseen()
    member.chain.read()
    member.chain.is_altered |= member.was_written
    value: torch.Tensor = member.value
    return value


def _without_history(tensor: DeferredWide) -> torch.Tensor:
    """Autograd is off down here, so a value that is made now cannot be kept for other uses."""
    member, chain = tensor._member, tensor._member.chain
    chain.is_bypassed = True
    if member.value is None:
        return chain.values([member.index], chain.operands)[member.index]
    chain.is_altered |= member.was_written
    value: torch.Tensor = member.value
    return value


def _written_unseen() -> TraceError:
    return TraceError(
        "A custom function or a script wrote in place to a wide layer's result, which had been left "
        "uncomputed. Give it a clone, or pass split=False."
    )


class _Deferred(torch.autograd.Function):
    """Gives the tensor a place in autograd's graph, for a custom function that takes it as an input."""

    @staticmethod
    def forward(ctx: Any, member: Member, shape: Sequence[int], *operands: torch.Tensor) -> DeferredWide:
        ctx.set_materialize_grads(False)
        ctx.chain, ctx.index = member.chain, member.index
        tensor = make_wrapper(
            DeferredWide, shape, dtype=member.chain.samples[member.index].dtype, device=operands[0].device
        )
        tensor._member = member
        return tensor

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        chain: Chain = ctx.chain
        if incoming is None:
            return (None,) * len(ctx.needs_input_grad)
        if chain.is_altered:
            raise TraceError(
                "A custom function took a wide layer's result that has a hook or was changed in place. Give "
                "it a clone, or pass split=False."
            )
        with torch.enable_grad():
            aliases = [x.view_as(x) for x in chain.operands]
            value = chain.values([ctx.index], aliases)[ctx.index]
        own = [aliases[x] for x in operands_of(chain.links, ctx.index)]
        return None, None, *whole_gradients(value, own, ctx.needs_input_grad[2:], incoming)
