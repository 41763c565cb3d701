"""Refusing a call in which a tensor that the model changes shares memory with another."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from remat_opt.torch.tensors import Layout
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.capture import Joint
from remat_opt.torch.traced.origins import site_of


def require_apart(call: Call, joint: Joint, constants: Iterable[object]) -> None:
    """A trace treats them as separate, so the one would not see the change to the other."""
    if not joint.updates:
        return
    inputs = {id(x): x for x in call.tensors}.values()  # one passed twice has a single stand-in
    sharing = defaultdict(list)
    for x in (*inputs, *constants):
        if isinstance(x, torch.Tensor) and x.layout == torch.strided:
            sharing[id(x.untyped_storage())].append(x)
    for position, node in joint.updates.items():
        changed = call.tensors[position]
        others = sharing[id(changed.untyped_storage())]
        if len(others) > 1 and sum(_overlap(changed, other) for other in others) > 1:
            raise site_of(node).refusal(
                f"the code changes {call.name_of(position)}, which shares memory with another tensor",
                "Clone one of them",
            )


def _overlap(*pair: torch.Tensor) -> bool:
    starts = [x.storage_offset() * x.element_size() for x in pair]
    ends = [start + Layout.of(x).extent * x.element_size() for start, x in zip(starts, pair, strict=True)]
    return bool(max(starts) < min(ends))
