"""The state of the random generators, to draw the same numbers again."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# Reading or setting a generator's state makes a tensor of it, and a rerun holds two.
STATE_BYTES = 2 * torch.get_rng_state().numel()


class Seeds:
    """PyTorch's generator for a device, or the given one. `everything` adds all that Python code may use."""

    def __init__(
        self, device: torch.device, generator: torch.Generator | None = None, *, everything: bool = False
    ) -> None:
        self._device, self._generator, self._everything = device, generator, everything
        self._state = self._read()

    @property
    def moved(self) -> bool:
        return self._read() != self._state

    def restore(self) -> None:
        self._write(self._state)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """The block draws what was drawn from here before, and leaves the generators as it found them."""
        current = self._read()
        self.restore()
        try:
            yield
        finally:
            self._write(current)

    def _read(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self._generator is not None:
            state["given"] = _as_bytes(self._generator.get_state())
        elif self._device.type != "cpu":
            state["device"] = _as_bytes(torch.get_device_module(self._device).get_rng_state(self._device))
        if self._everything or not state:
            state["cpu"] = _as_bytes(torch.get_rng_state())
        if self._everything:
            name, key, *rest = np.random.get_state()
            state["python"], state["numpy"] = random.getstate(), (name, np.asarray(key).tolist(), *rest)
        return state

    def _write(self, state: dict[str, Any]) -> None:
        if self._generator is not None:
            self._generator.set_state(_as_tensor(state["given"]))
        if "device" in state:
            torch.get_device_module(self._device).set_rng_state(_as_tensor(state["device"]), self._device)
        if "cpu" in state:
            torch.set_rng_state(_as_tensor(state["cpu"]))
        if "python" in state:
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])


def _as_bytes(state: torch.Tensor) -> bytes:
    with torch._C._DisableTorchDispatch():
        return bytes(state.numpy())


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
