"""What the ways to run a known step without the whole tape have in common."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from remat_opt.torch.tape.cells import Saved
from remat_opt.torch.tape.step import Step


class Shortcut(ABC):
    """Once the step turns out to differ, `step` takes over. `peak` is beyond `fixed_ram`."""

    def __init__(self, peak: int, new_step: Callable[[], Step], on_departure: Callable[[], None]) -> None:
        self.peak, self._new_step, self._on_departure = peak, new_step, on_departure
        self.step: Step | None = None
        self._saved: list[weakref.ref[Saved]] = []
        self._is_spent = False  # its last backward pass has begun

    @property
    def is_finished(self) -> bool:
        return self._is_spent or not any(saved() is not None for saved in self._saved)

    def end(self) -> Step | None:
        """End the forward pass. Returns the step, if it had to be recorded after all."""
        self._finish_forward()
        step, self.step = self.step, None
        return step

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def pack(self, tensor: torch.Tensor) -> Saved: ...

    @abstractmethod
    def unpack(self, saved: Saved) -> torch.Tensor: ...

    @abstractmethod
    def hand_over(self) -> None:
        """After the forward pass, let its tensors be counted and evicted."""

    @abstractmethod
    def _finish_forward(self) -> None: ...
