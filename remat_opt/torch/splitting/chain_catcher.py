"""Following one step's calls from a widening product to a narrowing one, and choosing the chunks."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from remat_opt.torch.private.autograd import (
    is_below_autograd,
)
from remat_opt.torch.private.modes import (
    unrecorded,
)
from remat_opt.torch.private.operators import OPERATOR_TYPES
from remat_opt.torch.splitting import chain_steps
from remat_opt.torch.splitting.chain import Chain
from remat_opt.torch.splitting.links import Link, is_gated, leading_to, saved_by_autograd
from remat_opt.torch.splitting.logits import DESCRIPTIONS
from remat_opt.torch.splitting.products import Product, Widths, are_ordinary, refuse_dispatch_modes
from remat_opt.torch.splitting.wide import DeferredWide

# Wide tensors that any plan holds at once: a step's operands, with its gradients in and out.
_FROZEN_COPIES, _PLAIN_COPIES, GATED_COPIES = 2, 3, 5
LEAST_BYTES = 2**20  # of a wide tensor; a smaller one is not worth other rounding
_SHARE_OF_ROOM = 1 / 8
_LEAST_ROWS, _USUAL_ROWS, _MOST_ROWS, _LEAST_CHUNKS = 8, 32, 2048, 4


class ChainCatcher:
    """One chain is open at a time, and any call that is not its own computes it first.

    So nothing can change its operands meanwhile. `refused` has the ids of weights that are to be left alone.
    A chain is split if, whole, it would need over `most` bytes.
    """

    def __init__(
        self, widths: Widths, refused: set[int], room: int | None, share: float, most: float
    ) -> None:
        self._widths, self._refused, self._room, self._share = widths, refused, room, share
        self._most = most
        self._open: Chain | None = None
        self._chains: list[weakref.ref[Chain]] = []
        self.count = 0  # of the chains that were split
        self.reader = ""  # the first call that ended a chain early
        self.unsaved = 0  # the bytes that eager would have saved in them

    def catch(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], as_head: Callable[..., Any]
    ) -> Any:
        """The call's result, or None if it is to run as it is."""
        chain = self._open
        if chain is not None and func in DESCRIPTIONS and torch.is_grad_enabled():
            return None
        if chain is not None and is_below_autograd():  # the tape's own call, under a script's operation
            return None
        product = Product.of(func, args, kwargs)
        if chain is not None:
            if not chain.is_read and chain.is_as_it_began:
                result = self._extend(chain, product, func, args, kwargs)
                if result is not None:
                    return result
            if len(chain.links) > 1 and product is None:  # past its activation, so it is no head
                self.reader = self.reader or getattr(func, "__name__", "")
            # A head stays deferred past this call, so it could go stale, or be out of a script's reach.
            may_write = any(x is operand for x in args for operand in chain.operands)
            self.close(None if may_write or isinstance(func, OPERATOR_TYPES) else as_head)
        if product is not None and self._may_start(product):
            self._open = Chain(product.rows)
            self._chains.append(weakref.ref(self._open))
            return _widened(self._open, product)
        return None

    def finish(self, as_head: Callable[..., Any]) -> None:
        """What the model has kept of a chain is computed now, before an optimizer changes the weights."""
        self.close(as_head)
        for chain in filter(None, (reference() for reference in self._chains)):
            if chain.is_unchanged:
                chain.read()
            # A custom function holds its values out of the plan's reach, so later steps do not defer them.
            if chain.is_bypassed:
                self._refused.update(id(x) for x in chain.operands[1:] if isinstance(x, torch.nn.Parameter))

    def refuses(self, weight: torch.Tensor) -> bool:
        return id(weight) in self._refused

    def abandon(self) -> None:
        self._open = None

    def close(self, as_head: Callable[..., Any] | None) -> None:
        chain, self._open = self._open, None
        if chain is not None:
            chain.read(as_head)

    def _extend(
        self, chain: Chain, product: Product | None, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if product is None:
            is_own = bool(args) and chain_steps.is_of(chain, args[0])
            return chain_steps.after_step(chain, func, args, kwargs) if is_own else None
        if product.rows is chain.operands[0] and self._may_start(product):
            return _widened(chain, product)
        if chain_steps.is_of(chain, product.rows) and product.results < product.inputs:
            return self._narrowed(chain, product)
        return None

    def _may_start(self, product: Product) -> bool:
        if not self._widths.may_start(product.function, product.inputs, product.results):
            return False
        operands = [product.rows, *product.weights]
        if not (torch.is_grad_enabled() and are_ordinary(operands)) or self.refuses(operands[1]):
            return False
        if any(x.is_inference() for x in operands):
            return False
        rows = product.rows.numel() // product.inputs
        size = rows * product.results * product.dtype.itemsize
        # With fewer rows, the weights' gradients, which chunks hold all at once, outweigh what is saved.
        has_rows = rows >= max(2 * _LEAST_ROWS, product.inputs / 2)
        return has_rows and size >= LEAST_BYTES and GATED_COPIES * size > self._most

    def _narrowed(self, chain: Chain, product: Product) -> torch.Tensor | None:
        wide: Any = product.rows
        end, rows, links = wide._member.index, wide.numel() // product.inputs, chain.links
        copies = GATED_COPIES if is_gated(links, end) else _PLAIN_COPIES
        copies = copies if wide.requires_grad else _FROZEN_COPIES
        if copies * rows * product.inputs * product.dtype.itemsize <= self._most:
            return None
        if chain.autocast is not None and (product.dtype == torch.float64) != (
            chain.operands[0].dtype == torch.float64
        ):
            return None  # autocast would lower one end and not the other
        if not chain.is_unchanged:
            return None

        def row_bytes(indices: Any) -> int:
            samples = (chain.samples[x] for x in indices)
            return sum(x.shape[-1] * x.element_size() for x in samples if isinstance(x, torch.Tensor))

        saved = saved_by_autograd(links, end) if wide.requires_grad else set()
        self.unsaved += rows * row_bytes(saved | {end} if product.weights[0].requires_grad else saved)
        refuse_dispatch_modes()
        self.count += 1
        self._open = None
        starts = (x for x in leading_to(links, [end]) if not links[x].sources)
        chunk = self._chunk(rows, row_bytes(saved | {end}) + 2 * row_bytes(starts), product)
        result = chain.run_in_chunks(end, product.function, product.weights, chunk)
        return result.view(*wide.shape[:-1], product.results)

    def _chunk(self, rows: int, row_bytes: int, product: Product) -> int:
        """A power of two, so that a room that wavers does not make each step another."""
        if self._room is None:  # as much as the result, which must fit anyway
            wanted = max(rows * product.results * product.dtype.itemsize / row_bytes, _USUAL_ROWS)
        else:
            wanted = _SHARE_OF_ROOM * self._room / row_bytes
        chunk = max(min(wanted, _MOST_ROWS, rows / _LEAST_CHUNKS) * self._share, _LEAST_ROWS)
        return 1 << math.floor(math.log2(chunk))


def _widened(chain: Chain, product: Product) -> DeferredWide:
    with unrecorded():
        sample = torch.empty(0, product.results, dtype=product.dtype, device=product.rows.device)
    index = chain.add(Link(product.function, [], chain.add_operands(product.weights)), sample)
    return DeferredWide.of(chain, index, (*product.rows.shape[:-1], product.results))
