"""Running a step that is known to fit with no tape, and starting one if it saves more than it did."""

import weakref
from collections.abc import Callable, Sequence

import torch

from remat_opt.torch.tape.cells import Saved, saved_size
from remat_opt.torch.tape.follower import is_last_pass, warn_of_new_graph
from remat_opt.torch.tape.step import Step


class Watch:
    """`sizes` are those of the tensors that the known step saved, in order. `peak` is beyond `fixed_ram`."""

    def __init__(self, sizes: Sequence[int], new_step: Callable[[], Step], peak: int) -> None:
        self._sizes, self._new_step, self.peak = sizes, new_step, peak
        self._saved: list[weakref.ref[Saved]] = []
        self._step: Step | None = None
        self._awaits_backward = self._is_spent = False

    @property
    def is_finished(self) -> bool:
        return self._is_spent or not any(saved() is not None for saved in self._saved)

    def pack(self, tensor: torch.Tensor) -> Saved:
        count = len(self._saved)
        if self._step is None and (count == len(self._sizes) or saved_size(tensor) > self._sizes[count]):
            self._step = self._adopted()
            self._step.begin()
        if self._step is not None:
            return self._step.pack(tensor)
        saved = Saved(tensor if tensor.is_leaf else tensor.detach(), self)
        self._saved.append(weakref.ref(saved))
        return saved

    def unpack(self, saved: Saved) -> torch.Tensor:
        if self._awaits_backward:
            self._is_spent = is_last_pass()
            self._awaits_backward = not self._is_spent
            warn_of_new_graph()
        return saved.tensor

    def end(self) -> Step | None:
        """The step, if it had to be recorded after all."""
        step, self._step, self._awaits_backward = self._step, None, True
        if step is not None:
            step.end()
        return step

    def hand_over(self) -> None:
        """After its forward pass, let its saved tensors be counted and paged."""
        self._adopted().close()

    def _adopted(self) -> Step:
        step = self._new_step()
        for reference in self._saved:
            if (saved := reference()) is not None:
                step.adopt(saved)
        self._saved.clear()
        return step
