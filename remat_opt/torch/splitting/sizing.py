"""How many rows a chunk takes, from the measured time and memory of chunks of several sizes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from remat_opt.torch.conditions import neutral
from remat_opt.torch.costs import Cost, cost_table
from remat_opt.torch.measuring import Meter, Run
from remat_opt.torch.splitting.loop import Loop
from remat_opt.torch.splitting.recipe import ROWS, Region

LEAST_ROWS, _MOST_ROWS, _LEAST_CHUNKS = 8, 4096, 4
_SHARE_OF_ROOM = 1 / 2  # the rest is for the activations
_QUICK_BYTES = 2**18  # with less, the time goes to Python
_REPEATS = 3  # a choice rests on these times, so one slow run must not count
_NOISE = 1.03  # a smaller chunk that is this near to the best is taken, so that runs tend to agree


def cheapest(region: Region, operands: Sequence[torch.Tensor], room: float, share: float, scribe: Any) -> int:
    """Small chunks are slow, and large ones make the step recompute more. With no operands, none is run."""
    allowed = _SHARE_OF_ROOM * (room - region.sum_bytes)
    if allowed == math.inf:  # in proportion to what must fit anyway
        allowed = max(region.sum_bytes / 2, region.input_bytes, _QUICK_BYTES)
    price = scribe.byte_price() if scribe and operands else 0.0
    seconds: dict[int, float] = {}
    size, previous = LEAST_ROWS, 0
    while size <= min(region.rows // _LEAST_CHUNKS, _MOST_ROWS):
        estimate = Cost(1.0, region.eager_bytes * size // region.rows, [])
        cost = _measured(region, operands, size, scribe) if operands else estimate
        if cost.workspace <= share * allowed:
            seconds[size] = -(-region.rows // size) * max(cost.seconds, cost.launch) + price * cost.workspace
        if (3 * cost.workspace - 2 * previous if previous else cost.workspace) > share * allowed:
            break
        size, previous = 2 * size, cost.workspace
    return next((x for x, total in seconds.items() if total <= _NOISE * min(seconds.values())), LEAST_ROWS)


def _measured(region: Region, operands: Sequence[torch.Tensor], size: int, scribe: Any) -> Cost:
    """Of one chunk with its gradients, on the step's real values. Their sums are there already."""
    device, family = operands[region.roles.index(ROWS)].device, f"a chunk of {region.recipe.key}"

    def prepare() -> Run:
        parts = [
            x.data[:size] if role == ROWS else x.data for x, role in zip(operands, region.roles, strict=True)
        ]
        wanted = [i for i, x in enumerate(region.operands) if x.requires_grad]
        ones = dict.fromkeys(range(len(region.results)), torch.ones((), device=device))
        return partial(
            Loop(region.recipe, parts, region.floats, wanted, is_early=True).run, size, ones, is_read=True
        )

    if (size,) not in (table := cost_table(device)).family(family):
        with neutral(), Meter(device, _REPEATS) as meter:
            if scribe is not None:
                scribe.make_all_room()
            seconds, peak, _, launch = meter.measure("a chunk of a split layer", prepare, len)
        table.add(family, (size,), Cost(seconds, peak, [], None, launch))
    return table.family(family)[size,]
