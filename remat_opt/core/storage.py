"""Devices that tensors are paged to."""

import math
from dataclasses import dataclass, replace

from remat_opt._support.units import require_number
from remat_opt.errors import OptionError, unknown


@dataclass(frozen=True, kw_only=True)
class Storage:
    """A transfer takes latency + bytes / bandwidth, and draws `power` meanwhile.

    Units are seconds, bytes per second, watts and bytes. `seconds_per_cost` is the length of one
    unit of the graph's `cost_cpu`, such as 1e-9. By default it is the graph's own. Transfers are not
    timed unless one of the two states it.
    """

    read_bandwidth: float
    write_bandwidth: float
    read_latency: float = 0.0
    write_latency: float = 0.0
    power: float | None = None
    capacity: int | None = None
    seconds_per_cost: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            divides = name.endswith("bandwidth") or name == "seconds_per_cost"
            require_number(name, value, least=1e-30 if divides else 0, whole=name == "capacity")
            if value == math.inf or (value is None and name not in ("power", "capacity", "seconds_per_cost")):
                raise OptionError(f"{name} must be a finite number, not {value}.")

    @staticmethod
    def preset(name: str, *, capacity: int | None = None, seconds_per_cost: float | None = None) -> "Storage":
        """A known device: cortex-m0, cortex-m4, raspberry-pi-4, jetson-tx2, nvme or pcie."""
        if name not in PRESETS:
            raise OptionError(unknown("storage", name, PRESETS))
        return replace(PRESETS[name], capacity=capacity, seconds_per_cost=seconds_per_cost)


def _device(read: tuple[float, float], write: tuple[float, float], watts: float) -> Storage:
    """From (milliseconds, MB/s) each way."""
    return Storage(
        read_latency=read[0] / 1e3,
        read_bandwidth=read[1] * 1e6,
        write_latency=write[0] / 1e3,
        write_bandwidth=write[1] * 1e6,
        power=watts,
    )


# The edge devices are POET's figures (Patil et al., ICML 2022); the last two are nominal for PCIe 4.0.
_SD_CARD = _device((0.109, 4.617), (0.113, 4.440), 0.33)
PRESETS = {
    "cortex-m0": _SD_CARD,
    "cortex-m4": _SD_CARD,
    "raspberry-pi-4": _device((0.0051, 45.5), (0.0185, 24.5), 0.15),
    "jetson-tx2": _device((0.54, 108.5), (2.396, 94.37), 0.309),
    "nvme": _device((0.08, 5_000), (0.02, 3_000), 6.0),
    "pcie": _device((0.01, 25_000), (0.01, 25_000), 10.0),
}
