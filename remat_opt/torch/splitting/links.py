"""The row-wise operations that a chain is made of, written down so that they can be run later."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

PRODUCTS = ("linear", "addmm")
VIEWS = ("reshape", "chunk", "split", "item")
# By what autograd saves of them.
_SAVING_INPUT = {"gelu", "silu", "mish", "elu", "leaky_relu", "softplus", "hardswish", "relu6", "hardtanh"}
_SAVING_INPUT |= {"erf", "square", "pow", "__pow__", "clamp", "clip"}
_SAVING_RESULT = {"relu", "sigmoid", "tanh"}
ACTIVATIONS = (_SAVING_INPUT | _SAVING_RESULT) - {"tanh"}  # which also caps logits
_PRODUCT_OF_TWO = {"mul", "__mul__", "__rmul__", "div", "__truediv__"}
_ARITHMETIC = _PRODUCT_OF_TWO | {"add", "__add__", "__radd__", "sub", "__sub__", "__rsub__", "neg", "__neg__"}

_OWNERS = {"torch": torch, "Tensor": torch.Tensor, "functional": functional}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{prefix}.{name}": getattr(owner, name)
    for name in sorted(_SAVING_INPUT | _SAVING_RESULT | _ARITHMETIC)
    for prefix, owner in _OWNERS.items()
    if hasattr(owner, name)
}
ELEMENT_WISE = {function: key for key, function in _FUNCTIONS.items()}
_FUNCTIONS |= {
    "reshape": torch.Tensor.reshape,
    "chunk": lambda x, count: x.chunk(count, -1),
    "split": lambda x, sizes: x.split(sizes, -1),
    "item": lambda parts, index: parts[index],
    "cast": lambda x, name: x.to(getattr(torch, name)),
}

Operands = Sequence[torch.Tensor]  # a chain's input, and then its weights and biases


class Link(NamedTuple):
    """`sources` are earlier links. A product with none reads the input, and its `args` place its operands."""

    function: str
    sources: Sequence[int]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]

    def apply(self, *values: Any) -> Any:
        return _FUNCTIONS[self.function](*values, *self.args, **self.kwargs)

    def multiply(self, rows: torch.Tensor, operands: Operands) -> torch.Tensor:
        weight, *bias = (operands[x] for x in self.args)
        if self.function == "addmm":
            return torch.addmm(bias[0], rows, weight)
        return functional.linear(rows, weight, *bias)


def leading_to(links: Sequence[Link], ends: Iterable[int]) -> list[int]:
    """The ends and all that they are made from, in order."""
    found = set(ends)
    for index in reversed(range(len(links))):
        if index in found:
            found.update(links[index].sources)
    return sorted(found)


def operands_of(links: Sequence[Link], end: int) -> list[int]:
    products = (links[x] for x in leading_to(links, [end]) if links[x].function in PRODUCTS)
    return [0, *(position for link in products for position in link.args)]


def evaluate(
    links: Sequence[Link], ends: Collection[int], widen: Callable[[int], torch.Tensor]
) -> dict[int, torch.Tensor]:
    """The values of `ends`. `widen` gives that of a link which reads the input."""
    order = leading_to(links, ends)
    last_use = {source: index for index in order for source in links[index].sources}
    values: dict[int, torch.Tensor] = {}
    for index in order:
        link = links[index]
        values[index] = link.apply(*(values[x] for x in link.sources)) if link.sources else widen(index)
        for source in set(link.sources):
            if last_use[source] == index and source not in ends:
                del values[source]
    return values


def saved_by_autograd(links: Sequence[Link], end: int) -> set[int]:
    """The links whose values eager keeps for the backward pass of those that lead to `end`."""
    saved: set[int] = set()
    for index in leading_to(links, [end]):
        link = links[index]
        if link.name in _SAVING_RESULT:
            saved.add(index)
        elif link.name in _SAVING_INPUT or (link.name in _PRODUCT_OF_TWO and len(link.sources) > 1):
            saved.update(link.sources)
    return saved


def is_gated(links: Sequence[Link], end: int) -> bool:
    return any(
        links[x].name in _PRODUCT_OF_TWO and len(set(links[x].sources)) > 1 for x in leading_to(links, [end])
    )
