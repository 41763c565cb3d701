"""Which of one step's products are put off, how finely they are split, and what that has saved."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from remat_opt.torch.splitting.products import Product
from remat_opt.torch.splitting.steps import PRODUCTS, Steps, is_gate, saved_by_autograd

SCORE_BYTES = 4
LOSS_COPIES = 3  # of the logits that eager's loss holds at once: the log-probabilities and two gradients
# Wide tensors that any plan for a whole chain holds at once: a step's operands, and its gradients.
_FROZEN_COPIES, _PLAIN_COPIES, GATED_COPIES = 2, 3, 5
LEAST_WIDE_BYTES = 2**20  # a smaller tensor is not worth other rounding
CHAIN_WIDENING = 2
_HEAD_WIDENING, _MANY_CLASSES = 4, 30_000  # a head has over so many results per input, or so many in all
_LEAST_ROWS, _MOST_ROWS, _LEAST_CHUNKS = 8, 2048, 4
_SHARE_OF_ROOM = 1 / 4  # for a chunk; the rest is for the activations
_QUICK_CHUNK_BYTES = 2**18  # with less, the time goes to Python


def is_head_shaped(shape: Sequence[int]) -> bool:
    classes, width = shape if len(shape) == 2 else (0, 0)
    return classes > width > 0 and (classes > _HEAD_WIDENING * width or classes >= _MANY_CLASSES)


@dataclass
class Policy:
    room: int | None  # what an absolute budget leaves beside all that is always resident
    share: float  # of the usual chunk
    most_for_a_head: float  # it is split if, whole, it would need more bytes
    most_for_a_chain: float
    widths: Collection[int] | None  # that a chain can have, where the model's weights are known
    refused: set[int]  # the ids of weights that are left alone, which outlives the step
    tied: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # see `embedding`
    is_trained: bool = True
    is_over: bool = False  # the wrapped call has returned

    avoided: int = 0  # the bytes of logits that have not been computed
    held: int = 0  # of gradients that were made early
    unsaved: int = 0  # that eager would have saved inside the chains
    has_split_a_chain: bool = False
    obstacle: str = ""

    def logits_bytes(self, product: Product) -> int:
        """Zero unless it is taken for a head."""
        rows, operands = math.prod(product.rows.shape[:-1]), (product.rows, *product.weights)
        size = SCORE_BYTES * rows * product.results
        is_head = product.function == "linear" and is_head_shaped(product.weights[0].shape)
        is_large = rows >= 2 * _LEAST_ROWS and LOSS_COPIES * size > self.most_for_a_head
        return (
            size
            if is_head and is_large and (any(x.requires_grad for x in operands) or not self.is_trained)
            else 0
        )

    def may_start_a_chain(self, product: Product) -> bool:
        rows = math.prod(product.rows.shape[:-1])
        size = rows * product.results * product.dtype.itemsize
        return (
            product.results >= CHAIN_WIDENING * product.inputs
            and (self.widths is None or product.results in self.widths)
            # With fewer rows, the weights' gradients, which chunks hold all at once, outweigh what is saved.
            and rows >= max(2 * _LEAST_ROWS, product.inputs / 2)
            and size >= LEAST_WIDE_BYTES
            and GATED_COPIES * size > self.most_for_a_chain
        )

    def splits_chain(self, steps: Steps, product: Product) -> bool:
        """`product` would narrow the last of the steps. If so, it is counted."""
        rows, is_trained = math.prod(product.rows.shape[:-1]), product.rows.requires_grad
        copies = GATED_COPIES if any(map(is_gate, steps.values())) else _PLAIN_COPIES
        size = rows * product.inputs * product.dtype.itemsize
        if (copies if is_trained else _FROZEN_COPIES) * size <= self.most_for_a_chain:
            return False
        saved = saved_by_autograd(steps) if is_trained else set()
        saved |= {max(steps)} if product.weights[0].requires_grad else set()
        self.unsaved += rows * sum(steps[x].row_bytes for x in saved)
        self.has_split_a_chain = True
        return True

    def chunk_rows(self, steps: Steps, rows: int) -> int:
        products = [x for x in steps.values() if x.function in PRODUCTS]
        sums = sum(SCORE_BYTES * x.width * steps[x.sources[0]].width for x in products)
        saved = saved_by_autograd(steps).union(*(x.sources for x in products)) - {0}
        widest = max(x.width * max(x.dtype.itemsize, SCORE_BYTES) for x in steps.values())
        row_bytes = widest + 2 * sum(steps[x].row_bytes for x in saved)  # each has a gradient
        if self.room is None:  # in proportion to what must fit anyway
            allowed = max(sums / 2, rows * steps[max(steps)].row_bytes, _QUICK_CHUNK_BYTES)
        else:
            allowed = _SHARE_OF_ROOM * (self.room - sums)
        chunk = int(max(min(allowed / row_bytes, _MOST_ROWS, rows / _LEAST_CHUNKS) * self.share, _LEAST_ROWS))
        # It is rounded, so that a room that wavers does not make each step another.
        return chunk - chunk % max(_LEAST_ROWS, 2 ** (chunk.bit_length() - 3))
