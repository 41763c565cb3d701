"""Where a schedule's time goes."""

from typing import NamedTuple

from remat_opt._support.units import format_cost


class Timing(NamedTuple):
    """In the unit of `cost_cpu`: the first runs, the reruns, and the waits for transfers."""

    compute: float
    reruns: float
    stalls: float

    def __str__(self) -> str:
        return " + ".join(f"{name} {format_cost(part)}" for name, part in self._asdict().items())

    def _on(self, channels: int) -> str:
        return f"{self}, on {'one channel' if channels == 1 else 'two channels'}"
