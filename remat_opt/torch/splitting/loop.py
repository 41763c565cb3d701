"""Running a recipe one chunk of rows at a time, with each chunk's gradients from autograd."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch

from remat_opt.torch.private.autograd import not_intercepted
from remat_opt.torch.splitting.kernels import Weight, exact
from remat_opt.torch.splitting.recipe import ROWS, SHARED, Recipe


class Loop:
    """`sums` are the gradients of the operands at the `wanted` positions, in at least single precision."""

    def __init__(
        self, recipe: Recipe, operands: Sequence[Any], floats: Any, wanted: Any, *, is_early: bool
    ) -> None:
        """Gradients that are made early have yet to be scaled, so even those of rows are not rounded."""
        self._recipe, self._floats, self._roles = recipe, floats, recipe.roles
        kinds = {i: exact(operands[i].dtype) if is_early or self._roles[i] != ROWS else None for i in wanted}
        self.sums = {i: torch.zeros_like(operands[i], dtype=dtype) for i, dtype in kinds.items()}
        self._operands: list[Any] = [
            x.detach() if role in (ROWS, SHARED) else Weight(x.detach().to(role), self.sums.get(i))
            for i, (x, role) in enumerate(zip(operands, self._roles, strict=True))
        ]
        self._first = operands[self._roles.index(ROWS)]

    def run(self, rows: int, incoming: Mapping[int, Any], *, is_read: bool) -> list[torch.Tensor]:
        """`incoming` has gradients by result. Returns the results if they are read."""
        results: list[torch.Tensor] = []
        with (
            torch.inference_mode(False),  # this also brings autograd back, which is off inside an operator
            torch.set_grad_enabled(bool(self.sums)),
            torch.autocast(self._first.device.type, enabled=False),
            not_intercepted(),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x),  # in place of the tape's
        ):
            for chunk in self._chunks(rows):
                parts = self._run_chunk(chunk, incoming, is_read)
                results = results or [x.new_zeros(len(self._first), x.shape[1]) for x in parts]
                for result in results:
                    result[chunk] = parts.pop(0)
        return [x.sum() if self._recipe.is_summed[i] else x for i, x in enumerate(results)]

    def _chunks(self, rows: int) -> Sequence[Any]:
        """Ignored rows only fill two chunks, so that a peak that is measured once holds for any labels.

        On an accelerator they are computed, since counting them would wait for the device.
        """
        count, order, ignored = len(self._first), None, self._recipe.ignored
        if ignored and self._first.is_cpu and count > rows:
            is_ignored = self._operands[ignored[0]].flatten() == ignored[1]
            order, count = (
                is_ignored.argsort(stable=True),
                max(min(2 * rows, count), count - int(is_ignored.sum())),
            )
        starts = [*range(0, max(count, 1), rows), count]
        if len(starts) > 2 and starts[-2] == count - 1:  # a single row would be compiled again
            starts[-2] -= 1
        return [slice(*x) if order is None else order[slice(*x)] for x in pairwise(starts)]

    def _run_chunk(self, chunk: Any, incoming: Mapping[int, Any], is_read: bool) -> list[torch.Tensor]:
        """A gradient with no axes is that of every element of its result."""
        given = [x[chunk] if role == ROWS else x for x, role in zip(self._operands, self._roles, strict=True)]
        leaves = {i: given[i].detach().requires_grad_() for i in self.sums if type(given[i]) is not Weight}
        results = self._recipe.module.forward(
            *(leaves.get(i, x) for i, x in enumerate(given)), *self._floats, is_read
        )
        roots = {i: x for i, x in incoming.items() if results[i].requires_grad}
        gradients = [
            (x[chunk] if x.dim() else x).to(results[i].dtype).expand_as(results[i]) for i, x in roots.items()
        ]
        torch.autograd.backward([results[i] for i in roots], gradients)
        for i, leaf in leaves.items():
            if leaf.grad is not None and self._roles[i] == ROWS:
                self.sums[i][chunk] = leaf.grad.to(self.sums[i].dtype)
            elif leaf.grad is not None:
                self.sums[i] += leaf.grad
        return [x.detach() for x in results if is_read]
