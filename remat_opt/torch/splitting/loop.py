"""Running a region one chunk of rows at a time, with each chunk's gradients from autograd."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from remat_opt.torch.private.tensors import is_alias_of
from remat_opt.torch.splitting.kernels import RowLosses, SummingProduct
from remat_opt.torch.splitting.steps import PRODUCTS, Step, Steps, evaluate


class Recipe(NamedTuple):
    steps: Steps
    rows: int  # of a chunk

    @classmethod
    def parse(cls, text: str, rows: int) -> "Recipe":
        steps = ((index, Step(*fields)) for index, fields in json.loads(text))
        return cls(
            {i: x._replace(dtype=getattr(torch, x.dtype.removeprefix("torch."))) for i, x in steps}, rows
        )

    @property
    def end(self) -> int:
        return max(self.steps)

    @property
    def is_loss(self) -> bool:
        return self.steps[self.end].function == "cross_entropy"

    def by_step(self, operands: Sequence[Any]) -> dict[int, list[Any]]:
        remaining = iter(operands)
        return {index: list(islice(remaining, step.operands)) for index, step in self.steps.items()}


class Loop:
    """`sums` are the gradients of the operands at the `wanted` positions, in at least single precision.

    With no `incoming` gradient, they are those of the result's sum.
    """

    def __init__(
        self, recipe: Recipe, operands: Sequence[torch.Tensor], wanted: Sequence[int], incoming: Any = None
    ) -> None:
        self._recipe, self._incoming, self._input = recipe, incoming, operands[0]
        kinds = {i: torch.promote_types(operands[i].dtype, torch.float32) for i in wanted}
        if 0 in kinds and incoming is not None:  # each row is then written once, as it will stay
            kinds[0] = self._input.dtype
        self.sums = {i: operands[i].new_zeros(operands[i].shape, dtype=kind) for i, kind in kinds.items()}
        self._sums = recipe.by_step([self.sums.get(i) for i in range(len(operands))])
        self._operands = {
            index: [x.detach().to(recipe.steps[index].dtype) for x in own]
            for index, own in recipe.by_step(operands).items()
        }
        self._saved: list[torch.Tensor] = []  # by autograd, of the present chunk

    def gradients(self) -> dict[int, torch.Tensor]:
        self.run()
        return self.sums

    def run(self) -> torch.Tensor:
        """Returns the result, which is empty if only the gradients are wanted."""
        last, is_forward = self._recipe.steps[self._recipe.end], self._incoming is None
        with (
            torch.inference_mode(False),  # this also brings autograd back, which is off inside an operator
            torch.set_grad_enabled(bool(self.sums)),
            torch.autocast(self._input.device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.graph.saved_tensors_hooks(self._pack, lambda x: x),  # in place of the tape's
        ):
            result = self._input.new_zeros(len(self._input) * is_forward, last.width, dtype=last.dtype)
            for chunk in self._chunks():
                self._run_chunk(chunk, result)
        return result

    def _pack(self, tensor: torch.Tensor) -> torch.Tensor:
        self._saved.append(tensor.detach())
        return self._saved[-1]

    def _chunks(self) -> Sequence[Any]:
        """Rows whose label is ignored only fill the first, so that a peak measured once holds for any labels.

        On an accelerator they are computed, since counting them would wait for the device.
        """
        rows, last = self._recipe.rows, self._recipe.steps[self._recipe.end]
        if not (self._recipe.is_loss and self._input.is_cpu and len(self._input)):
            return [slice(start, start + rows) for start in range(0, len(self._input), rows)]
        is_ignored = self._operands[last.sources[1]][0].flatten() == last.args[0]
        return is_ignored.argsort(stable=True)[: max(rows, int((~is_ignored).sum()))].split(rows)

    def _run_chunk(self, chunk: Any, result: torch.Tensor) -> None:
        recipe, rows = self._recipe, self._operands[0][0][chunk].detach().requires_grad_(0 in self.sums)

        def run(index: int, sources: list[Any]) -> Any:
            step, operands = recipe.steps[index], self._operands[index]
            if not sources:
                return operands[0][chunk] if index else rows
            if step.function in PRODUCTS and self.sums:
                is_read = index != recipe.end or self._incoming is None
                return SummingProduct.of(step, sources[0], operands, self._sums[index], is_read=is_read)
            # Each of a head's values has one reader, which may overwrite it unless autograd has saved it.
            is_spare = recipe.is_loss and not any(is_alias_of(x, sources[0]) for x in self._saved)
            if step.function == "cross_entropy":
                scores = sources[0].to(step.dtype, copy=not is_spare)
                return RowLosses.apply(scores, sources[1], operands[0] if operands else None, *step.args)
            return step.apply(sources, operands, in_place=is_spare)

        narrow = evaluate(recipe.steps, [recipe.end], run)[recipe.end]
        self._saved.clear()
        if self._incoming is None:
            result[chunk] = narrow.detach()
        if self.sums:
            narrow.backward(torch.ones_like(narrow) if self._incoming is None else self._incoming[chunk])
        if 0 in self.sums:
            self.sums[0][chunk] = rows.grad.to(self.sums[0].dtype)
