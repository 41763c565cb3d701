"""Running a step that is known to fit as it is, and starting a tape only if it saves more than it did."""

import weakref
from collections.abc import Callable, Sequence

import torch

from remat_opt.torch.tape.cells import Packed, Saved, saved_size, saving_node
from remat_opt.torch.tape.follower import is_last_pass, warn_of_new_graph
from remat_opt.torch.tape.operators import unseen_by_dynamo
from remat_opt.torch.tape.shortcut import Shortcut
from remat_opt.torch.tape.step import Step


class Watch(Shortcut):
    """`packed` has each tensor that the known step saved, in order."""

    def __init__(
        self,
        packed: Sequence[Packed],
        peak: int,
        new_step: Callable[[], Step],
        on_departure: Callable[[], None],
    ) -> None:
        super().__init__(peak, new_step, on_departure)
        self._packed = packed
        self._awaits_backward = False

    def begin(self) -> None:
        pass

    @unseen_by_dynamo
    def pack(self, tensor: torch.Tensor) -> Saved:
        count = len(self._saved)
        if self.step is None and (
            count == len(self._packed) or saved_size(tensor) > self._packed[count].size
        ):
            self.step = self._as_step()
            self.step.begin()
        if self.step is not None:
            return self.step.pack(tensor)
        saved = Saved(tensor if tensor.is_leaf else tensor.detach(), self, count, saving_node())
        self._saved.append(weakref.ref(saved))
        return saved

    def unpack(self, saved: Saved) -> torch.Tensor:
        if self._awaits_backward:
            self._is_spent = is_last_pass()
            self._awaits_backward = not self._is_spent
            warn_of_new_graph()
        return saved.tensor

    def _finish_forward(self) -> None:
        self._awaits_backward = True
        if self.step is not None:
            self.step.end()

    def hand_over(self) -> None:
        self._as_step().close()

    def _as_step(self) -> Step:
        self._on_departure()
        step = self._new_step()
        for reference in self._saved:
            if (saved := reference()) is not None:
                step.adopt(saved)
        self._saved.clear()
        return step
