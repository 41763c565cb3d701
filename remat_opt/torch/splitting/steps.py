"""The table of row-wise steps, and a region's steps as plain data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

# Element-wise functions, by what autograd saves of them.
_SAVING_INPUT = {"gelu", "silu", "mish", "elu", "leaky_relu", "softplus", "hardswish", "relu6", "hardtanh"}
_SAVING_INPUT |= {"erf", "square", "pow", "__pow__", "clamp", "clip"}
_SAVING_RESULT = {"relu", "sigmoid", "tanh"}
_SCALINGS = {"mul", "__mul__", "__rmul__", "multiply", "div", "__truediv__", "divide", "true_divide"}
_SUMS = {"add", "__add__", "__radd__", "sub", "__sub__", "__rsub__", "neg", "__neg__"}

ON_LOGITS = _SCALINGS | _SUMS | {"tanh"}  # any other shows that a wide value is inside an MLP
PRODUCTS = ("linear", "addmm")

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{owner.__name__}.{name}": getattr(owner, name)
    for name in sorted(_SAVING_INPUT | _SAVING_RESULT | _SCALINGS | _SUMS)
    for owner in (torch, torch.Tensor, functional)
    if hasattr(owner, name)
}
ELEMENT_WISE = {function: key for key, function in _FUNCTIONS.items()}
_FUNCTIONS |= {
    "linear": functional.linear,
    "addmm": lambda rows, weight, bias: torch.addmm(bias, rows, weight),
    "same": lambda rows: rows,  # a cast, or a step that only moves whole rows
    "cut": lambda rows, widths: rows.split(widths, -1),
    "part": lambda parts, index: parts[index],
}


class Step(NamedTuple):
    """Its function takes the values of earlier steps, then so many tensors of its own, and then `args`.

    A step with no sources is an input: its one tensor has a row for each of the region's.
    """

    function: str
    sources: Sequence[int]
    dtype: torch.dtype
    width: int
    operands: int = 0
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]

    @property
    def row_bytes(self) -> int:
        return int(self.width * self.dtype.itemsize)

    def apply(
        self, sources: Sequence[Any], operands: Sequence[torch.Tensor], *, in_place: bool = False
    ) -> Any:
        """On matrices. The casts stand for those of autocast."""
        sources = [x.to(self.dtype) if isinstance(x, torch.Tensor) else x for x in sources]
        operands = [x.to(self.dtype) for x in operands]
        function = _FUNCTIONS[self.function]
        function = getattr(torch.Tensor, f"{self.name}_", function) if in_place else function
        return function(*sources, *operands, *self.args, **self.kwargs)


Steps = Mapping[int, Step]  # by their number in the region, in order


def leading_to(steps: Sequence[Step], ends: Collection[int]) -> Steps:
    found = set(ends)
    for index in reversed(range(len(steps))):
        if index in found:
            found.update(steps[index].sources)
    return {index: steps[index] for index in sorted(found)}


def evaluate(steps: Steps, ends: Collection[int], run: Callable[[int, list[Any]], Any]) -> dict[int, Any]:
    """`run` takes a step's number and its sources' values. Any but the `ends` is freed after its last use."""
    last_use = {source: index for index, step in steps.items() for source in step.sources}
    values: dict[int, Any] = {}
    for index, step in steps.items():
        values[index] = run(index, [values[x] for x in step.sources])
        values = {x: value for x, value in values.items() if x in ends or last_use[x] > index}
    return values


def is_gate(step: Step) -> bool:
    return step.name in _SCALINGS and len(set(step.sources)) > 1


def saved_by_autograd(steps: Steps) -> set[int]:
    """The values that its element-wise steps keep for the backward pass."""
    saved = {index for index, step in steps.items() if step.name in _SAVING_RESULT}
    return saved.union(*(x.sources for x in steps.values() if x.name in _SAVING_INPUT or is_gate(x)))
