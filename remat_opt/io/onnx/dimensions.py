"""The sizes that a model leaves open, and the user sets."""

import shlex
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from remat_opt.errors import GraphError, OptionError, unknown
from remat_opt.io.onnx.model import Model, Tensor, Tensors, bits_of

_MAX_SIZE = 2**48


class Dimensions:
    """An open axis goes by its name in the file. One that has none is called TENSOR:AXIS."""

    def __init__(self, model: Model, batch_size: int | None, given: Mapping[str, int]) -> None:
        if not isinstance(given, Mapping):
            raise OptionError(f'dimensions is {given!r}. Give names and sizes, as in {{"sequence": 128}}.')
        self._model = model
        self._sizes = {name: _size(f"The dimension {name!r}", size, 0) for name, size in given.items()}
        self._axes = {name: _axes_of(name, kind) for name, kind in model.inputs.items()}
        self._open = {x: None for axes in self._axes.values() for x in axes if isinstance(x, str)}
        self._batch = self._batch_names()
        self._empty = self._empty_axes()
        if batch_size is not None:
            self._set_batch(_size("batch_size", batch_size, 1))

    @property
    def has_open_batch(self) -> bool:
        return bool(self._batch)

    def inputs(self) -> Tensors:
        self._sizes = dict.fromkeys(self._empty, 0) | self._sizes
        if unset := [name for name in self._open if name not in self._sizes]:
            self.require_all_used()  # a misspelt name is the likelier cause
            owner = next(name for name, axes in self._axes.items() if unset[0] in axes)
            raise GraphError(
                f"The input {owner!r} has the shape {self._axes[owner]}, and the model leaves "
                f"{', '.join(map(repr, unset))} open. {self._remedy(unset)}"
            )
        return {
            name: Tensor(
                self._model.inputs[name].tensor_type.elem_type,
                tuple(self._sizes[x] if isinstance(x, str) else x for x in axes),
            )
            for name, axes in self._axes.items()
        }

    def of_result(self, tensor: str, axis: int, cause: str) -> int:
        """The size given for an axis that inference cannot tell."""
        name = f"{tensor}:{axis}"
        self._open[name] = None
        if name not in self._sizes:
            raise GraphError(f"{cause} State the most that it can be. {self._remedy([name])}")
        return self._sizes[name]

    def require_all_used(self) -> None:
        results = {name for operation in self._model.operations for name in operation.results}
        is_early = not self._open.keys() <= self._sizes.keys()  # the results' axes are not known yet
        for name in self._sizes:
            if name in self._open or (is_early and str(name).rpartition(":")[0] in results):
                continue
            if self._open:
                raise OptionError(unknown("dimension", name, self._open))
            raise OptionError(
                f"The model has no dimension {name!r}: all its shapes are fixed. Leave it out, or export "
                "the model with dynamic axes."
            )

    def _empty_axes(self) -> list[str]:
        """Those written as 0. If no input would then have an element, an exporter has meant them as open."""
        empty = [
            [
                f"{name}:{k}"
                for k, x in enumerate(kind.tensor_type.shape.dim)
                if x.WhichOneof("value") == "dim_value" and not x.dim_value
            ]
            for name, kind in self._model.inputs.items()
        ]
        return [name for names in empty for name in names] if not all(empty) else []

    def _batch_names(self) -> list[str]:
        """Those that are called a batch, wherever they are; or else each input's first."""
        called = [name for name in self._open if "batch" in name.lower()]
        first = {name: axes[0] for name, axes in self._axes.items() if axes}
        return called + [
            x for name, x in first.items() if isinstance(x, str) and (not called or x == f"{name}:0")
        ]

    def _set_batch(self, size: int) -> None:
        for name in self._batch:
            self._sizes.setdefault(name, size)
        if self._batch and all(self._sizes[name] != size for name in self._batch):
            raise OptionError(
                f"batch_size is {size}, but the dimension {self._batch[0]!r} is given as "
                f"{self._sizes[self._batch[0]]}. Give only one of them."
            )

    def _remedy(self, names: list[str]) -> str:
        others = [name for name in names if name not in self._batch]
        has_batch = len(others) < len(names)
        keywords = ["batch_size=N"] * has_batch
        if others:
            keywords.append("dimensions={" + ", ".join(f'"{name}": N' for name in others) + "}")
        flags = ["--batch-size N"] * has_batch + [f"--dimension {shlex.quote(name)}=N" for name in others]
        return f"Give read_graph {', '.join(keywords)}, or run remat-opt convert with {' '.join(flags)}."


def _size(what: str, size: Any, least: int) -> int:
    if isinstance(size, bool) or not isinstance(size, Integral) or not least <= int(size) <= _MAX_SIZE:
        raise OptionError(f"{what} is {size!r}. Give a whole number from {least} to 2**48.")
    return int(size)


def _axes_of(name: str, kind: Any) -> list[int | str]:
    """Each axis's size, or its name if it is open. Some exporters write 0 or -1 for an open one."""
    if bits_of(kind.tensor_type.elem_type) is None:
        raise GraphError(
            f"The input {name!r} is not a tensor of numbers, so it has no known size. Export the numeric "
            "part of the model."
        )
    if not kind.tensor_type.HasField("shape"):
        raise GraphError(f"The input {name!r} has no shape, not even a rank. Export the model with one.")
    return [
        x.dim_value if x.dim_value > 0 else x.dim_param if x.dim_param not in ("", "?") else f"{name}:{axis}"
        for axis, x in enumerate(kind.tensor_type.shape.dim)
    ]
