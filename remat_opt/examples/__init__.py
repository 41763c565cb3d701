"""Training graphs computed from layer shapes, to try remat_opt without a file."""

from collections.abc import Callable

from remat_opt.core.graph import Graph
from remat_opt.errors import GraphError, unknown
from remat_opt.examples.networks import chain, resnet50, transformer, unet, vgg16

__all__ = ["chain", "load", "resnet50", "transformer", "unet", "vgg16"]

_FIXED = {"vgg16": vgg16, "resnet50": resnet50, "unet": unet}
_SIZED: dict[str, Callable[[int], Graph]] = {"chain": chain, "transformer": transformer}


def load(name: str) -> Graph:
    """An example by name: `chain:N`, `vgg16`, `resnet50`, `unet` or `transformer:LAYERS`."""
    family, _, count = name.partition(":")
    if name in _FIXED:
        return _FIXED[name]()
    if family not in _SIZED:
        raise GraphError(unknown("example", name, [*_FIXED, "chain:N", "transformer:LAYERS"]))
    if not count.isdecimal() or len(count) > 5:
        raise GraphError(f"The example {name!r} needs a length from 1 to 99999, as in {family}:8.")
    return _SIZED[family](int(count))
