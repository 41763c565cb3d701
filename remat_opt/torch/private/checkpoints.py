"""Standing in for `torch.utils.checkpoint`. Libraries keep the function, so its halves are patched."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils import checkpoint

from remat_opt.torch.private.autograd import top_hooks
from remat_opt.torch.private.modes import unseen_by_dynamo

# Given a way to run the region again, and whether that must draw the same numbers: a context to run it in,
# or None to leave it to PyTorch.
StandIn = Callable[[Callable[[], Any], bool], AbstractContextManager[None] | None]


def is_checkpointing() -> bool:
    return (hooks := top_hooks()) is not None and getattr(hooks[1], "__module__", "") == checkpoint.__name__


def has_own_hooks() -> bool:
    """Whether the caller has saved-tensor hooks on, which may change values. A checkpoint's do not."""
    hooks = top_hooks()
    owner = str(getattr(hooks and hooks[1], "__module__", ""))
    return hooks is not None and owner != checkpoint.__name__ and not owner.startswith("remat_opt.")


@functools.cache
def intercept_checkpoints(stand_in: StandIn) -> None:
    usual_steps = checkpoint._checkpoint_without_reentrant_generator

    def steps(
        function: Any, keeps_seeds: bool, contexts: Any, /, *more: Any, **kwargs: Any
    ) -> Iterator[None]:
        """PyTorch runs the region where this yields. Three options come before the region's arguments."""
        region = stand_in(functools.partial(function, *more[3:], **kwargs), keeps_seeds)
        if region is None:
            yield from usual_steps(function, keeps_seeds, contexts, *more, **kwargs)
            return
        own, _ = contexts()
        with region, nullcontext() if isinstance(own, checkpoint._CachingTorchDispatchMode) else own:
            yield

    def apply(kind: Any, function: Any, keeps_seeds: bool, /, *args: Any) -> Any:
        has_gradients = any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
        region = stand_in(functools.partial(function, *args), keeps_seeds) if has_gradients else None
        if region is None:
            return super(checkpoint.CheckpointFunction, kind).apply(function, keeps_seeds, *args)
        with region:  # through aliases, an input's gradients are summed in the same order
            return function(
                *(x.view_as(x) if getattr(x, "requires_grad", False) is True else x for x in args)
            )

    checkpoint._checkpoint_without_reentrant_generator = steps
    checkpoint.CheckpointFunction.apply = classmethod(unseen_by_dynamo(apply, and_callees=False))
