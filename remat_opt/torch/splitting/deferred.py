"""The tensor that stands for a value that has not been computed."""

from collections.abc import Sequence
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.call_rules import name_of
from remat_opt.torch.private.autograd import RESET_HOOKS, STAND_INS, apply_plainly
from remat_opt.torch.private.modes import (
    unseen_by_dynamo,
    without_function_modes,
    without_subclasses,
)
from remat_opt.torch.private.operators import operator_of
from remat_opt.torch.private.tensors import changes_of, make_wrapper, trees
from remat_opt.torch.splitting.chunks import whole_gradients
from remat_opt.torch.splitting.guarding import guard
from remat_opt.torch.splitting.noting import note
from remat_opt.torch.splitting.operation import MixesRows
from remat_opt.torch.splitting.policy import Policy
from remat_opt.torch.splitting.regions import become, may_put_off, read
from remat_opt.torch.splitting.rewriting import rewritten
from remat_opt.torch.splitting.terms import evaluate
from remat_opt.torch.splitting.values import Value, replay

# What can be told without the values.
_PROPERTIES = (
    "shape dtype device ndim layout requires_grad output_nr is_leaf is_cuda is_cpu is_meta is_sparse"
)
_METHODS = "size dim ndimension numel nelement element_size is_floating_point is_complex __len__ __hash__"
DESCRIPTIONS = {getattr(torch.Tensor, name).__get__ for name in (*_PROPERTIES.split(), "is_nested")}
DESCRIPTIONS |= {*(getattr(torch.Tensor, x) for x in _METHODS.split()), torch.is_floating_point, torch.numel}
_WAYS_TO_THE_GRADIENT = {torch.Tensor.register_hook, torch.Tensor.retain_grad, torch.Tensor.grad.__get__}
_WRITTEN_UNSEEN = (
    "A script or an extension took a wide layer's result, which had been left uncomputed, and it was written "
    "in place. Give it a clone, or pass split=False."
)


class Deferred(torch.Tensor):
    """Row-wise calls on it are noted. Any other computes it, and it turns into a plain tensor if it can."""

    _value: Value

    @staticmethod
    def of(value: Value) -> "Deferred":
        with without_function_modes():
            trained = [x.tensor for x in value.call.givens if x.tensor.requires_grad]
            tensor: Deferred = apply_plainly(_StandIn, value, *trained * value.symbol.term.requires_grad)
        return tensor

    @classmethod
    @unseen_by_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_description = func in DESCRIPTIONS and args[0]._value.tensor is None
        deferred = [] if is_description else [x for x in trees.tree_leaves((args, kwargs)) if type(x) is cls]
        if func == RESET_HOOKS or not deferred:  # or it is in a container that cannot be opened
            with without_subclasses():
                return func(*args, **kwargs)
        values = [x._value for x in deferred if x._value.tensor is None]
        if any(x.is_open() for x in values):  # a teacher's may be from another call
            policy = max((x.call.policy for x in values), key=lambda x: (not x.is_over, x.is_trained))
            is_first = args and type(args[0]) is cls and not kwargs
            found = rewritten(func, args[0], args[1:], args[0]._value.symbol.axis) if is_first else None
            if found is not None:
                return None if func is torch.Tensor.__setitem__ else found
            if (found := noted(policy, func, args, kwargs)) is not None:
                return found
        for x in _differentiated(func, args, kwargs):
            if type(x) is cls and x._value.is_narrow:
                x.computed(name_of(func))
            if type(x) is cls and x._value.is_bypassed:
                raise TraceError(
                    "The step was split, so its logits and the other values inside a split get no gradient. "
                    "Pass split=False to see one."
                )
        deferred.sort(key=lambda x: x._value.call.number if type(x) is cls else 0)
        tensors = {id(x): x.computed(name_of(func)) if type(x) is cls else x for x in deferred}
        args, kwargs = trees.tree_map_only(cls, lambda x: tensors[id(x)], (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Code that goes round `__torch_function__` gets the values, and its gradient reaches `_StandIn`."""
        if any(isinstance(x, cls) for x in trees.tree_leaves(operator_of(func).written(args, kwargs or {}))):
            raise TraceError(_WRITTEN_UNSEEN)
        with without_function_modes():
            args, kwargs = trees.tree_map_only(cls, cls._without_history, (args, kwargs or {}))
            return func(*args, **kwargs)

    def computed(self, reader: str = "") -> torch.Tensor:
        value = self._value
        if value.tensor is None:
            read(value, reader)
        return value.tensor if type(self) is Deferred else self

    def _without_history(self) -> torch.Tensor:
        """Autograd is off down here, so a value that is made now cannot be kept for other uses."""
        value = self._value
        value.is_bypassed = True
        if value.tensor is not None and changes_of(value.tensor) != value.version:
            raise TraceError(_WRITTEN_UNSEEN)
        return (replay([value], {})[0] if value.tensor is None else value.tensor).data


STAND_INS[Deferred] = lambda x: x.computed("a custom function")


def noted(policy: Policy, func: Any, args: Any, kwargs: Any, *, is_sure: bool = False) -> Any:
    """What the call returns, or None if it has to run."""
    if not may_put_off():
        return None
    leaves, structure = trees.tree_flatten((args, kwargs))
    values = (x._value if type(x) is Deferred else x for x in leaves)
    known = [x.tensor if type(x) is Value and x.tensor is not None else x for x in values]
    try:
        with without_function_modes():
            results, structure, writes = note(policy, func, known, structure)
    except MixesRows:
        return None
    tensors = [Deferred.of(x) if type(x) is Value else evaluate([x], {})[0] for x in results]
    if writes and not become(known[0], tensors[0]):
        return None
    tensors = leaves[:1] if writes else tensors
    made = [(x, y) for x, y in zip(results, tensors, strict=True) if type(x) is Value]
    for value, tensor in made:
        value.call.is_sure |= is_sure
        value.hand_out(tensor)
    for value, _ in made if policy.is_over else ():  # no catcher watches its operands any more
        if value.is_narrow and value.is_waiting:
            read(value, name_of(func))
        elif value.is_waiting:
            guard(value)
    return trees.tree_unflatten(tensors, structure)


def gradient_target(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Where the gradient of a tensor that a step returns will arrive."""
    if type(tensor) is not Deferred:
        return [tensor]
    value = tensor._value
    return [x.tensor for x in value.call.givens] if value.tensor is None else [value.tensor]


def _differentiated(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors whose gradient the call asks for. A loss's node is only looked at."""
    if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
        return trees.tree_leaves((args[1:], kwargs.get("inputs")))
    is_node = func == torch.Tensor.grad_fn.__get__ and not args[0]._value.is_narrow
    return [args[0]] if is_node or func in _WAYS_TO_THE_GRADIENT else []


class _StandIn(torch.autograd.Function):
    """Gives the tensor a place in autograd's graph, for a script or an extension that takes it."""

    @staticmethod
    def forward(ctx: Any, value: Value, *_: torch.Tensor) -> Deferred:
        ctx.set_materialize_grads(False)
        tensor = make_wrapper(
            Deferred, value.symbol.shape, dtype=value.symbol.dtype, device=value.call.device
        )
        tensor._value = ctx.value = value
        return tensor

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if incoming is None:
            return (None,) * len(ctx.needs_input_grad)
        givens = [x for x in ctx.value.call.givens if x.tensor.requires_grad]

        def compute(aliases: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            return replay([ctx.value], dict(zip(givens, aliases, strict=True)))

        return None, *whole_gradients(compute, [x.tensor for x in givens], incoming)
