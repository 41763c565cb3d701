"""What each kind of budget comes to, in bytes, before a step's forward pass and after it."""

import math
from fractions import Fraction

import torch

from remat_opt._support.units import parse_budget
from remat_opt.core.graph import Graph, numbered
from remat_opt.frontends.planner import AUTO, LEAST, Planner
from remat_opt.torch.planning.lowering import TURN, Lowered
from remat_opt.torch.planning.program import Program
from remat_opt.torch.planning.solving import automatic_budget
from remat_opt.torch.splitting import Splitter


class Limits:
    """All live steps share an absolute budget. A share, or "min", is each one's own."""

    def __init__(self, planner: Planner, splitter: Splitter) -> None:
        self._splitter = splitter
        budget, saved = planner.budget, planner.saved
        if saved is not None and budget in (None, LEAST):
            budget = saved.budget or saved.peak_ram or 0
        assert budget is not None
        self._amount = budget if budget in (AUTO, LEAST) else parse_budget(budget)
        self.ceiling: float = math.inf  # on any budget, once the device has run out of memory
        self._most = 0  # the largest share so far
        self.is_absolute = self._amount == AUTO or isinstance(self._amount, int)
        self.always_fits = isinstance(self._amount, Fraction) and self._amount >= 1

    def absolute(self, device: torch.device, resident: int) -> int | None:
        """`resident` are the bytes that the budget covers and that are allocated already."""
        if self._amount == AUTO:
            return automatic_budget(device, resident)
        return self._amount if isinstance(self._amount, int) else None

    def forward_capacity(self, known: Program | None, growth: float) -> float:
        """A relative budget is known only when the forward pass ends, so this errs low."""
        if self.always_fits or known is None:
            return math.inf if self.always_fits else -math.inf
        capacity = known.capacity * min(1, growth) ** 2
        if isinstance(self._amount, Fraction):
            saved = sum(known.lowered.recording.sizes[x] for x in known.directions.saved) if growth > 1 else 0
            capacity = max(capacity, self._amount * saved * growth)
        return float(capacity)

    def most(self, graph: Graph) -> int:
        """The share of the largest step so far."""
        return graph.fixed_ram + self._most

    def _eager_peak(self, graph: Graph) -> int:
        """A share is of the step as eager would run it, with all that splitting has left uncomputed."""
        peak, tally = graph.base_peak - graph.fixed_ram, self._splitter.tally
        if not tally.avoided:
            return peak
        saved = int(numbered(graph).unplanned_ram[graph.operation_index(TURN)]) + tally.unsaved
        return max(peak, saved + tally.avoided)

    def relative(self, lowered: Lowered, forward_peak: int) -> int | str:
        """A step that turns out short may have used more than its own share, but not the largest step's."""
        if not isinstance(self._amount, Fraction):
            return LEAST
        graph = lowered.graph
        forward_peak -= graph.fixed_ram - lowered.recording.resident
        share = math.floor(self._amount * self._eager_peak(graph))
        self._most = max(self._most, share)
        return graph.fixed_ram + (self._most if share < forward_peak <= self._most else share)
