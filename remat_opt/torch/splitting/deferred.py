"""The tensor that stands for a wide value that has not been computed."""

from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.private.autograd import RESET_HOOKS
from remat_opt.torch.private.modes import unseen_by_dynamo, without_function_modes, without_subclasses
from remat_opt.torch.private.operators import operator_of
from remat_opt.torch.private.tensors import changes_of, make_wrapper, trees
from remat_opt.torch.splitting.chunks import whole_gradients
from remat_opt.torch.splitting.noting import note
from remat_opt.torch.splitting.products import Product
from remat_opt.torch.splitting.region import Region, Value
from remat_opt.torch.splitting.steps import leading_to

# What can be told without the values.
_PROPERTIES = (
    "shape dtype device ndim layout requires_grad output_nr is_leaf is_cuda is_cpu is_meta is_sparse"
)
_METHODS = "size dim ndimension numel nelement element_size is_floating_point is_complex __len__ __hash__"
DESCRIPTIONS = {getattr(torch.Tensor, name).__get__ for name in (*_PROPERTIES.split(), "is_nested")}
DESCRIPTIONS |= {*(getattr(torch.Tensor, x) for x in _METHODS.split()), torch.is_floating_point, torch.numel}
_WAYS_TO_THE_GRADIENT = {torch.Tensor.register_hook, torch.Tensor.retain_grad}
_WAYS_TO_THE_GRADIENT |= {torch.Tensor.grad.__get__, torch.Tensor.grad_fn.__get__}
_WRITTEN_UNSEEN = (
    "A custom function or a script wrote in place to a wide layer's result, which had been left uncomputed. "
    "Give it a clone, or pass split=False."
)


class Deferred(torch.Tensor):
    """Row-wise steps on it are noted. Any other use computes it, as eager would."""

    _value: Value

    @staticmethod
    def of(value: Value) -> "Deferred":
        region = value.region
        operands = (x for index in leading_to(region.steps, [value.index]) for x in region.operands[index])
        tensor: Deferred = _StandIn.apply(value, *operands)
        return tensor

    @staticmethod
    def is_of(region: Region, tensor: Any) -> bool:
        return type(tensor) is Deferred and tensor._value.region is region

    @classmethod
    @unseen_by_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        product = Product.of(func, args, kwargs)
        first, *rest = (product.rows, product) if product else args or [None]
        is_waiting = isinstance(first, cls) and not first._value.region.is_read
        if is_waiting and (noted := first._noted(func, rest, kwargs)) is not None:
            return noted
        regions = {x._value.region for x in trees.tree_leaves((args, kwargs)) if isinstance(x, cls)}
        # With no regions, it is in a container that cannot be opened.
        if (is_waiting and func in DESCRIPTIONS) or func == RESET_HOOKS or not regions:
            with without_subclasses():
                return func(*args, **kwargs)
        for region in (x._value.region for x in _differentiated(func, args, kwargs) if isinstance(x, cls)):
            if region.has_run_in_chunks:
                raise TraceError(
                    "The step was split, so its wide values and logits get no gradient. Pass split=False to "
                    "see one."
                )
            region.is_altered = True
        args, kwargs = trees.tree_map_only(cls, lambda x: x._computed(name_of(func)), (args, kwargs))
        result = func(*args, **kwargs)
        for region in regions:
            region.notice_writes()
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Code that goes round `__torch_function__` gets the values, and its gradient reaches `_StandIn`."""
        if any(isinstance(x, cls) for x in trees.tree_leaves(operator_of(func).written(args, kwargs or {}))):
            raise TraceError(_WRITTEN_UNSEEN)
        with without_function_modes():
            args, kwargs = trees.tree_map_only(cls, cls._without_history, (args, kwargs or {}))
            return func(*args, **kwargs)

    def _noted(self, func: Any, args: Any, kwargs: Any) -> Any:
        value, before = self._value, self._value.index
        found = note(func, value, [x._value if isinstance(x, Deferred) else x for x in args], kwargs)
        if found is not value:
            return trees.tree_map_only(Value, Deferred.of, found)
        if value.index != before and self.requires_grad:  # the step was in place
            with without_function_modes():
                self.grad_fn.index = value.index
        return self

    def _computed(self, reader: str) -> torch.Tensor:
        with without_function_modes():
            if changes_of(self):  # its history has moved on, and that of its value has not
                raise TraceError(_WRITTEN_UNSEEN)
        self._value.region.read(reader)
        return self._value.tensor

    def _without_history(self) -> torch.Tensor:
        """Autograd is off down here, so a value that is made now cannot be kept for other uses."""
        value, region = self._value, self._value.region
        region.bypass()
        return value.tensor if region.is_read else region.computed([value.index])[value.index]


def gradient_target(tensor: torch.Tensor) -> torch.Tensor:
    """Where the gradient of a tensor that a step returns will arrive."""
    if not isinstance(tensor, Deferred):
        return tensor
    return tensor._value.tensor if tensor._value.region.is_read else tensor._value.region.input


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def _differentiated(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors whose gradient the call asks for."""
    if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
        return trees.tree_leaves((args[1:], kwargs.get("inputs")))
    return [args[0]] if func in _WAYS_TO_THE_GRADIENT else []


class _StandIn(torch.autograd.Function):
    """Gives the tensor a place in autograd's graph, for a custom function that takes it as an input."""

    @staticmethod
    def forward(ctx: Any, value: Value, *operands: torch.Tensor) -> Deferred:
        ctx.set_materialize_grads(False)
        ctx.region, ctx.index = value.region, value.index
        tensor = make_wrapper(Deferred, value.shape, dtype=value.step.dtype, device=operands[0].device)
        tensor._value = value
        return tensor

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        region: Region = ctx.region
        if incoming is None:
            return (None,) * len(ctx.needs_input_grad)
        region.bypass()
        if region.is_altered:
            raise TraceError(
                "A custom function took a wide layer's result that has a hook or was changed in place. Give "
                "it a clone, or pass split=False."
            )
        operands = {index: region.operands[index] for index in leading_to(region.steps, [ctx.index])}
        return None, *whole_gradients(
            lambda x: region.computed([ctx.index], x)[ctx.index], operands, incoming
        )
