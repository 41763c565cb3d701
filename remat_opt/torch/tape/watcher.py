"""Counting what the program allocates outside any step: in a loss, in evaluation, or as it loads its data.

Nothing here changes what that code does. Steps that wait for their backward pass give way to it.
"""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from remat_opt.torch.call_rules import (
    ATTEND,
    BACKWARD_PASSES,
    RULES,
    Arguments,
    attention_now,
    is_lookup,
    name_of,
)
from remat_opt.torch.private import modes
from remat_opt.torch.private.autograd import running_pass, top_hooks
from remat_opt.torch.private.modes import Lingering, unseen_by_dynamo
from remat_opt.torch.tape.outside import Outside
from remat_opt.torch.tensors import plain_tensors, tensors_in

_MOVES = ("to", "cuda")
_SMALL = 256  # bytes; a call on less, such as a loss's scaling, is not worth a trial


class Watcher(Lingering):
    """It ends by itself once `is_needed` says so."""

    def __init__(self, outside: Outside, is_needed: Callable[[], object]) -> None:
        super().__init__()
        self.outside, self.is_needed = outside, is_needed

    @unseen_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        if types and modes.has_own_handler(types) and not self.is_over:
            return NotImplemented  # the subclass comes back with calls on plain tensors
        if is_lookup(func) or modes.is_compiling() or running_pass() >= 0 or modes.is_exporting():
            return func(*args, **kwargs)
        self.is_over = self.is_over or not self.is_needed()
        if self.is_over or self.outside.is_foreseen():
            return func(*args, **kwargs)
        return (self._differentiate if func in BACKWARD_PASSES else self._count)(func, args, kwargs)

    def _count(self, func: Any, args: Any, kwargs: Any) -> Any:
        outside, need, hides = self.outside, 0, False
        with modes.without_function_modes():
            given = plain_tensors((*args, *kwargs.values()))
            if not outside.has_a_step() and outside.ledger.adopt(x.untyped_storage() for x in given):
                outside.make_room(0)
            is_large = not given or sum(x.nbytes for x in given) > _SMALL
            key = attention_now() if RULES.get(func) == ATTEND else func
            if is_large and key not in RULES and (catalog := outside.catalog()) is not None:
                arguments = Arguments(args, kwargs)
                priced = catalog.price(key, key, arguments, [False] * len(given), outside.make_room_for_trial)
                need, hides = priced.likely_need, priced.traits.needs_history
                outside.make_room(need)
            old = {id(x.untyped_storage()) for x in given}
        result = func(*args, **kwargs)
        with modes.without_function_modes():
            made = [x for x in plain_tensors(result) if id(x.untyped_storage()) not in old]
            if given and isinstance(given[0], Parameter) and outside.ledger.is_for_a_block:
                is_move = name_of(func) in _MOVES and made  # or else it may be an initialisation
                outside.place(made[0] if is_move else given[0], is_trained=given[0].requires_grad)
            if made and (size := outside.ledger.add(x.untyped_storage() for x in made)):
                if (node := made[0].grad_fn) is not None:
                    inner = max(0, need - size) * hides
                    outside.saved_bytes += (size + inner) * is_large
                    outside.has_hooks |= top_hooks() is not None
                    if inner:
                        outside.ledger.add_hidden(node, inner, made[0].device)
                outside.make_room(0)
        return result

    def _differentiate(self, func: Any, args: Any, kwargs: Any) -> Any:
        with modes.without_function_modes():
            self.outside.before_backward(tensors_in(args[0]))
        try:
            gradients = func(*args, **kwargs)
            with modes.without_function_modes():
                self.outside.ledger.add(x.untyped_storage() for x in plain_tensors(gradients))
            return gradients
        finally:
            self.outside.settle()
            self.is_over = not self.is_needed()
