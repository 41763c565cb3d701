"""A chain from its widening products to its narrowing one, and its gradients, a chunk of rows at a time."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from remat_opt.torch.splitting.links import Link, Operands, evaluate, leading_to


class ChainRecipe(NamedTuple):
    links: Sequence[Link]  # the last is the narrowing product
    autocast: str | None  # the name of its dtype

    @classmethod
    def of(cls, links: Sequence[Link], autocast: torch.dtype | None) -> "ChainRecipe":
        """A chunk is always a matrix, and writes nothing in place."""
        kept = []
        for link in links:
            args = [(-1, link.args[0][-1])] if link.function == "reshape" else link.args
            kwargs = {name: x for name, x in link.kwargs.items() if name != "inplace"}
            kept.append(link._replace(args=args, kwargs=kwargs))
        return cls(kept, autocast and str(autocast).removeprefix("torch."))

    @classmethod
    def parse(cls, text: str) -> "ChainRecipe":
        links, autocast = json.loads(text)
        return cls([Link(*link) for link in links], autocast)

    def cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.autocast is None else tensor.to(getattr(torch, self.autocast))

    def as_recorded(self, device: torch.device) -> torch.autocast:
        dtype = None if self.autocast is None else getattr(torch, self.autocast)
        return torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False)

    def result(self, rows: torch.Tensor, operands: Operands) -> torch.Tensor:
        *links, last = self.links
        with self.as_recorded(rows.device):
            values = evaluate(links, last.sources, lambda index: links[index].multiply(rows, operands))
            return last.multiply(values[last.sources[0]], operands)


# As one operator, the tape measures and reruns it whole, and never looks inside.
@torch.library.custom_op("remat_opt::split_chain", mutates_args=())
def split_chain(operands: list[torch.Tensor], recipe: str, rows: int) -> torch.Tensor:
    chain, inputs = ChainRecipe.parse(recipe), operands[0]
    cast = [inputs, *map(chain.cast, operands[1:])]
    last = chain.links[-1]
    weight = cast[last.args[0]]
    result = weight.new_empty(len(inputs), weight.shape[last.function == "addmm"])
    for chunk, place in zip(inputs.split(rows), result.split(rows), strict=True):
        place.copy_(chain.result(chain.cast(chunk), cast))
    return result


class _Gradients:
    """Sums them over chunks in place, in at least single precision. Autograd sees only a chunk's middle."""

    def __init__(self, chain: ChainRecipe, operands: Operands, wanted: Sequence[bool]) -> None:
        self._chain, self._operands = chain, [operands[0], *map(chain.cast, operands[1:])]
        # The input's rows are each written by one chunk.
        kinds = [operands[0].dtype, *(torch.promote_types(x.dtype, torch.float32) for x in operands[1:])]
        self.sums = [
            x.new_zeros(x.shape, dtype=kind) if is_wanted else None
            for x, kind, is_wanted in zip(operands, kinds, wanted, strict=True)
        ]

    def add(self, chunk: slice, incoming: torch.Tensor) -> None:
        *links, last = self._chain.links
        rows, of_input = self._chain.cast(self._operands[0][chunk]), self.sums[0]
        starts = {
            x: links[x].multiply(rows, self._operands)
            for x in leading_to(links, last.sources)
            if not links[x].sources
        }
        trained = [
            x for x in starts if any(self.sums[position] is not None for position in (0, *links[x].args))
        ]
        for index in trained:
            starts[index].requires_grad_()
        with torch.enable_grad(), self._chain.as_recorded(rows.device):
            middle = self._chain.cast(evaluate(links, last.sources, starts.__getitem__)[last.sources[0]])
        self._add_to_weights(last, middle.detach(), incoming)
        if not trained:
            return
        found = torch.autograd.grad(middle, [starts[x] for x in trained], incoming @ self._weight(last))
        for index, gradient in zip(trained, found, strict=True):
            self._add_to_weights(links[index], rows, gradient)
            if of_input is not None:
                _add_product(of_input[chunk], gradient, self._weight(links[index]))

    def _weight(self, link: Link) -> torch.Tensor:
        """With a row for each result."""
        weight: torch.Tensor = self._operands[link.args[0]]
        return weight.T if link.function == "addmm" else weight

    def _add_to_weights(self, link: Link, rows: torch.Tensor, gradient: torch.Tensor) -> None:
        of_weight, *of_bias = (self.sums[x] for x in link.args)
        if of_weight is not None:
            _add_product(of_weight, *((rows.T, gradient) if link.function == "addmm" else (gradient.T, rows)))
        if of_bias and of_bias[0] is not None:
            of_bias[0].add_(gradient.sum(0, dtype=of_bias[0].dtype))


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


class SplitChain(torch.autograd.Function):
    """Takes the operands, the recipe's text and the rows of a chunk. It saves nothing wide."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *operands, recipe, rows = arguments
        ctx.save_for_backward(*operands)
        ctx.remat_opt_options = recipe, rows  # lets the tape measure this node before it has run
        result: torch.Tensor = split_chain(operands, recipe, rows)
        return result

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (recipe, rows), operands, wanted = ctx.remat_opt_options, ctx.saved_tensors, ctx.needs_input_grad[:-2]
        chain = ChainRecipe.parse(recipe)
        if torch.is_grad_enabled():  # a second derivative keeps every row's values anyway
            own = [x.view_as(x) for x in operands]
            return *whole_gradients(chain.result(own[0], own), own, wanted, incoming), None, None
        with torch.autocast(incoming.device.type, enabled=False):
            gradients = _Gradients(chain, operands, wanted)
            for start in range(0, len(incoming), rows):
                gradients.add(slice(start, start + rows), incoming[start : start + rows])
        return *gradients.sums, None, None


def whole_gradients(
    result: torch.Tensor, aliases: Operands, wanted: Sequence[bool], incoming: torch.Tensor
) -> list[torch.Tensor | None]:
    """Of aliases, since an operand may also be what another is made from, and that path is autograd's."""
    trained = [x for x, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(result, trained, incoming, create_graph=torch.is_grad_enabled()))
    return [next(found) if is_wanted else None for is_wanted in wanted]
