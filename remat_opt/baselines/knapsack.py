"""PyTorch's `activation_memory_budget` rule."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

from remat_opt._support.units import require_number
from remat_opt.baselines.base import Attempt, Baseline, search_knob
from remat_opt.baselines.checkpoints import droppable, runs_keeping
from remat_opt.baselines.estimate import estimate_backward
from remat_opt.baselines.packers import PACKERS, Packer
from remat_opt.baselines.split import saved_candidates
from remat_opt.core.problem import Problem
from remat_opt.core.selection import Picks, Selector, as_picks
from remat_opt.engine.session import Session
from remat_opt.errors import OptionError, unknown
from remat_opt.simulator import Replay

Algorithm = Callable[[list[int], list[float], int], Any]

_CAPS = 400


@dataclass(frozen=True, kw_only=True)
class Knapsack(Baseline):
    """Save the tensors that avoid most recomputation, within a cap on saved bytes.

    algorithm: "dp", "greedy", "milp", or a function `(sizes, costs, cap)` that returns the positions of the
        candidates to save. One that returns PyTorch's `(cost, saved, recomputed)` works too.
    cap: in bytes; by default, the cap that gives the cheapest schedule that fits.
    candidates: ids or patterns; by default, the forward tensors that the backward pass reads. Other forward
        tensors are recomputed where they can be.
    """

    name = "knapsack"
    algorithm: str | Algorithm = "dp"
    cap: int | None = None
    candidates: Picks | None = None

    def __post_init__(self) -> None:
        if not callable(self.algorithm) and self.algorithm not in list(PACKERS):
            raise OptionError(unknown("knapsack algorithm", self.algorithm, PACKERS))
        require_number("cap", self.cap, least=0, whole=True)
        if self.candidates is not None:
            vars(self)["candidates"] = as_picks("candidates", self.candidates)

    def run(self, session: Session) -> None:
        problem, stats = session.problem, session.stats
        try:
            super().run(session)
        finally:
            if "saved" in stats:
                saved = {problem.graph.tensor_index(node) for node in stats["saved"]}
                trace = estimate_backward(problem, set(self._candidates(problem)), saved)
                stats.update(estimated_peak=max(trace).bytes, estimate_trace=[list(level) for level in trace])

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        tensors = self._candidates(problem)
        weights = [problem.size[tensor] for tensor in tensors]
        values = [float(problem.prices.compute[problem.producer[tensor]]) for tensor in tensors]
        if callable(self.algorithm):
            pack: Packer = partial(_own, self.algorithm, weights, values)
        else:
            pack = PACKERS[self.algorithm](weights, values)

        def with_cap(cap: int) -> Replay:
            saved = sorted(tensors[item] for item in pack(cap))
            return attempt(
                runs_keeping(problem, set(saved)),
                cap=cap,
                saved_bytes=sum(problem.size[tensor] for tensor in saved),
                saved=[problem.indexed.ids[tensor] for tensor in saved],
            )

        caps = sorted({sum(weights) * step // _CAPS for step in range(_CAPS + 1)}, reverse=True)
        search_knob(caps if self.cap is None else [self.cap], with_cap)

    def _candidates(self, problem: Problem) -> list[int]:
        if self.candidates is None:
            return saved_candidates(problem)
        chosen = sorted(Selector(problem.graph).tensors(as_picks("candidates", self.candidates)))
        for tensor in sorted(set(chosen) - droppable(problem)):
            raise OptionError(
                f"The candidate {problem.indexed.ids[tensor]!r} is not a forward tensor that may be "
                "recomputed. Leave it out."
            )
        return chosen


def _own(algorithm: Algorithm, weights: list[int], values: list[float], capacity: int) -> list[int]:
    """A user's algorithm, held to its contract."""
    answer = algorithm(list(weights), list(values), capacity)
    is_pytorchs = isinstance(answer, tuple) and len(answer) == 3 and isinstance(answer[1], Iterable)
    saved = answer[1] if is_pytorchs else answer
    taken: list[Any] = list(saved) if isinstance(saved, Iterable) else [None]
    is_position = [
        isinstance(i, Integral) and not isinstance(i, bool) and 0 <= int(i) < len(weights) for i in taken
    ]
    if not all(is_position) or len(set(taken)) < len(taken):
        raise OptionError(
            f"The knapsack algorithm returned {answer!r:.100}. Return the positions to save, each once, "
            f"from 0 to {len(weights) - 1}."
        )
    if (total := sum(weights[item] for item in taken)) > capacity:
        raise OptionError(
            f"The knapsack algorithm saves {total:,} bytes under a cap of {capacity:,}. Keep to it."
        )
    return taken
