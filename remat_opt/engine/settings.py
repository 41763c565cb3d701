"""The limits and choices of one solve."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from remat_opt._support.units import require_number
from remat_opt.engine.progress import Progress
from remat_opt.errors import OptionError

DEFAULT_TIME_LIMIT = 60.0
DEFAULT_GAP = 1e-4


@dataclass(frozen=True, kw_only=True)
class Settings:
    """As the user gave them: None stands for a default, which a solver need not honour."""

    solver: object = None
    time_limit: float | None = None
    gap: float | None = None
    threads: int | None = None
    seed: int | None = None
    work_limit: float | None = None
    warm_start: Iterable[Sequence[Any]] | None = None
    options: Mapping[str, Any] | None = None
    progress: Callable[[Progress], object] | None = None
    first_plan_only: bool = False  # any plan that fits will do

    def __post_init__(self) -> None:
        require_number("time_limit", self.time_limit, least=0)
        require_number("gap", self.gap, least=0)
        require_number("threads", self.threads, least=1, whole=True)
        require_number("seed", self.seed, least=0, whole=True)
        require_number("work_limit", self.work_limit, least=0)
        if self.gap is not None and self.gap >= 1:
            raise OptionError(f"gap is a fraction of the cost, not {self.gap}. For 1%, give 0.01.")
        if self.seed is not None and self.seed >= 2**31 - 1:
            raise OptionError(f"The seed {self.seed} is too large for solvers. Keep it below 2**31 - 1.")
        if self.work_limit == math.inf:
            raise OptionError("work_limit is infinite. For no limit at all, give time_limit=math.inf.")
        if not (self.options is None or isinstance(self.options, Mapping)):
            raise OptionError(f"options is {self.options!r}. Give a dict of the solver's own options.")
        if not (self.progress is None or callable(self.progress)):
            raise OptionError(f"progress is {self.progress!r}. Give a function of one argument.")

    def refuse(self, method: str, *names: str) -> None:
        """Raise if the user gave any of these settings."""
        for name in names:
            if getattr(self, name):
                raise OptionError(f"The method {method!r} has no use for {name}. Leave it out.")

    @property
    def wanted_gap(self) -> float:
        return DEFAULT_GAP if self.gap is None else self.gap

    @property
    def seconds(self) -> float:
        if self.time_limit is not None:
            return self.time_limit
        return DEFAULT_TIME_LIMIT if self.work_limit is None else math.inf

    @property
    def cores(self) -> int:
        """How many threads may work side by side. A repeatable solve takes turns on one."""
        if self.work_limit is not None:
            return 1
        return self.threads or min(2, os.cpu_count() or 1)

    @property
    def explicit_controls(self) -> list[str]:
        """The controls that the user set, and that the solver must therefore honour."""
        names = ["time_limit", "gap", "seed", "work_limit", "warm_start"]
        return [name for name in names if getattr(self, name) is not None] + ["threads"] * (
            (self.threads or 1) > 1
        )
