"""The state of the random generators, to draw the same numbers again."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from remat_opt.torch.private.modes import unrecorded

# Reading or setting a generator's state makes a tensor of it, and a rerun holds two.
STATE_BYTES = 2 * torch.get_rng_state().numel()


class Seeds:
    """PyTorch's generator for a device, or the given one. `everything` adds all that Python code may use."""

    def __init__(
        self, device: torch.device, generator: torch.Generator | None = None, *, everything: bool = False
    ) -> None:
        self._device, self._everything = device, everything
        self._generator = _default_generator(device) if generator is None else generator
        self._state = self._read()

    def moved(self) -> set[str]:
        """The generators that have been drawn from since: "own" is the given one, or the device's."""
        now = self._read()
        return {name for name, state in self._state.items() if _comparable(state) != _comparable(now[name])}

    def restore(self, *, is_lasting: bool = True) -> None:
        own = self._state["own"]
        if not isinstance(own, torch.Generator):
            self._write(self._state)
        elif is_lasting and "own" in self.moved():  # captured graphs hold the state that is in place
            self._write(self._state | {"own": _state_of(own)})
        else:
            assert self._generator is not None
            own = self._generator.graphsafe_get_state() if is_lasting else own.clone_state()
            self._write(self._state | {"own": own})

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """The block draws what was drawn from here before, and leaves the generators as it found them."""
        current = self._read(is_shared=True)
        self.restore(is_lasting=False)
        try:
            yield
        finally:
            self._write(current)

    def _read(self, *, is_shared: bool = False) -> dict[str, Any]:
        generator, state = self._generator, dict[str, Any]()
        if generator is None:
            state["own"] = torch.get_device_module(self._device).get_rng_state(self._device)
        elif generator.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            # Setting a CUDA generator's state would reseed cuDNN's dropout, and swapping it does not.
            state["own"] = generator.graphsafe_get_state() if is_shared else generator.clone_state()
        else:
            state["own"] = _state_of(generator)
        if self._everything:
            if generator is not torch.default_generator:
                state["cpu"] = _state_of(torch.default_generator)
            state["python"], state["numpy"] = random.getstate(), np.random.get_state()
        return state

    def _write(self, state: dict[str, Any]) -> None:
        own = state["own"]
        if self._generator is None:
            torch.get_device_module(self._device).set_rng_state(own, self._device)
        elif isinstance(own, bytes):
            self._generator.set_state(_as_tensor(own))
        else:
            self._generator.graphsafe_set_state(own)
        if "cpu" in state:
            torch.set_rng_state(_as_tensor(state["cpu"]))
        if "python" in state:
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])


def _default_generator(device: torch.device) -> torch.Generator | None:
    if device.type != "cuda":
        return torch.default_generator if device.type == "cpu" else None
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def _comparable(state: Any) -> Any:
    if isinstance(state, torch.Generator):
        return state.initial_seed(), state.get_offset()
    return state.tolist() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def _state_of(generator: torch.Generator) -> bytes:
    with unrecorded():
        return bytes(generator.get_state().numpy())


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
