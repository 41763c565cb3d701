"""Saying when a step holds more than its trace, which stands for one step alone, has counted."""

import torch

from remat_opt._support.units import format_bytes
from remat_opt.core.result import Result
from remat_opt.frontends.planner import Planner
from remat_opt.torch.planning.solving import warn
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.call import Call


def kept_gradients(call: Call, planner: Planner, settings: Settings) -> int:
    """The bytes of gradients from an earlier step, where the budget has yet to count them."""
    if settings.accumulate_gradients or not planner.is_in_bytes:
        return 0
    return sum(
        x.nbytes for x in call.trained if x.is_leaf and x.grad is not None and x.grad.layout == torch.strided
    )


def warn_of_overrun(plan: Result, extra: int, cause: str, remedy: str) -> None:
    excess = (plan.peak_ram or 0) + extra - (plan.budget or 0)
    if extra and plan.budget is not None and excess > 0:
        warn(f"{cause} may take a traced step {format_bytes(excess)} over its budget. {remedy}.")
