"""The tensor that stands for logits that have not been computed."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.private.modes import (
    without_subclasses,
)
from remat_opt.torch.private.operators import schema_of
from remat_opt.torch.private.tensors import make_wrapper, trees, version_of
from remat_opt.torch.splitting import steps
from remat_opt.torch.splitting.head import Logits

# What can be told without the values.
_PROPERTIES = (
    "shape dtype device ndim layout requires_grad output_nr is_leaf is_cuda is_cpu is_meta is_sparse"
)
_METHODS = "size dim ndimension numel nelement element_size is_floating_point is_complex __len__ __hash__"
DESCRIPTIONS = {getattr(torch.Tensor, name).__get__ for name in (*_PROPERTIES.split(), "is_nested")}
DESCRIPTIONS |= {getattr(torch.Tensor, name) for name in _METHODS.split()} | {
    torch.is_floating_point,
    torch.numel,
}
_WAYS_TO_THE_GRADIENT = {torch.Tensor.register_hook, torch.Tensor.retain_grad}
_WAYS_TO_THE_GRADIENT |= {getattr(torch.Tensor, name).__get__ for name in ("grad", "grad_fn")}


class DeferredLogits(torch.Tensor):
    """Cross entropy runs on it in chunks. Any use that is not a row-wise step computes it, as eager would."""

    _logits: Logits

    @staticmethod
    def of(logits: Logits) -> "DeferredLogits":
        tensor = _Deferred.apply(logits, *logits.head.operands)
        logits.deferred = weakref.ref(tensor)
        return tensor

    def gradient_target(self) -> torch.Tensor:
        """Where the gradient of a loss on these logits will arrive."""
        head = self._logits.head
        return self._logits.value if head.is_read else head.operands[0]

    def was_written(self) -> bool:
        return _was_changed(self._logits)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls) and not args[0]._logits.head.is_read:
            logits = args[0]._logits
            if func in DESCRIPTIONS:
                with without_subclasses():
                    return func(*args, **kwargs)
            if func is torch.nn.functional.cross_entropy:
                if (loss := steps.cross_entropy(logits, *args[1:], **kwargs)) is not None:
                    return loss
            elif torch.is_grad_enabled() and (later := steps.after_step(logits, func, args[1:], kwargs)):
                return cls.of(later)
        if any(
            isinstance(x, cls) and x._logits.head.is_in_a_loss for x in differentiated_by(func, args, kwargs)
        ):
            raise TraceError(
                "The loss was split, so the logits get no gradient. Pass split=False to see one."
            )
        if not any(isinstance(x, cls) for x in trees.tree_leaves((args, kwargs))):
            with without_subclasses():  # it is in a container that cannot be opened
                return func(*args, **kwargs)
        args, kwargs = trees.tree_map_only(cls, lambda x: _computed(x, func), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Code that goes round `__torch_function__` gets the values, and its gradient reaches `_Deferred`."""
        if schema_of(func).is_mutable or not all(
            x._logits.head.is_read for x in trees.tree_leaves(args) if isinstance(x, cls)
        ):
            raise TraceError(
                f"{func} was called on logits that a split loss has left uncomputed. Call logits.clone() "
                "first, or pass split=False."
            )
        args, kwargs = trees.tree_map_only(cls, lambda x: x._logits.value, (args, kwargs or {}))
        return func(*args, **kwargs)


def differentiated_by(func: Callable[..., Any], args: Any, kwargs: Any) -> list[Any]:
    """The tensors whose gradient the call asks for."""
    if func in (torch.autograd.grad, torch.autograd.backward):
        return trees.tree_leaves((args[1:], kwargs.get("inputs")))
    return [args[0]] if func in _WAYS_TO_THE_GRADIENT else []


def _computed(tensor: DeferredLogits, func: Callable[..., Any]) -> torch.Tensor:
    tensor._logits.head.read(_name_of(func))
    return tensor._logits.value


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


class _Deferred(torch.autograd.Function):
    """Gives the tensor a place in autograd's graph, for a custom function that takes it as an input."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, *_: torch.Tensor | None) -> DeferredLogits:
        ctx.set_materialize_grads(False)
        ctx.logits = logits
        tensor = make_wrapper(DeferredLogits, logits.shape, dtype=logits.dtype, device=logits.hidden.device)
        tensor._logits = logits
        return tensor

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        logits: Logits = ctx.logits
        if incoming is None:
            return None, None, None, None
        logits.head.require_unchanged()
        if torch.is_grad_enabled() or _was_changed(logits):
            raise TraceError(
                "A custom function took logits that were changed in place, or is differentiated twice. Pass "
                "it logits.clone(), or pass split=False."
            )
        operands = [
            x if x is None else x.detach().requires_grad_(x.requires_grad) for x in logits.head.operands
        ]
        trained = [x for x in operands if x is not None and x.requires_grad]
        with torch.enable_grad():
            found = iter(torch.autograd.grad(logits.recomputed(*operands), trained, incoming))
        return None, *(next(found) if x is not None and x.requires_grad else None for x in operands)


def _was_changed(logits: Logits | None) -> bool:
    if logits is None or not logits.head.is_read:
        return False
    is_written = logits.value is not None and version_of(logits.value) != logits.version
    return is_written or _was_changed(logits.parent)
