"""Training graphs computed from layer shapes, to try remat_opt without a file."""

from collections.abc import Callable
from functools import partial

from remat_opt.core.graph import Graph
from remat_opt.errors import GraphError, unknown
from remat_opt.examples.edge import edge_resnet, edge_vgg
from remat_opt.examples.layered import layered
from remat_opt.examples.networks import (
    chain,
    lstm,
    mobilenet,
    resnet50,
    transformer,
    transformer_7b,
    unet,
    vgg16,
)

__all__ = [
    "chain",
    "edge_resnet",
    "edge_vgg",
    "layered",
    "load",
    "lstm",
    "mobilenet",
    "resnet50",
    "transformer",
    "transformer_7b",
    "unet",
    "vgg16",
]

_FIXED: dict[str, Callable[[], Graph]] = {
    "vgg16": vgg16,
    "mobilenet": mobilenet,
    "resnet50": resnet50,
    "unet": unet,
    "transformer-7b": transformer_7b,
    "transformer-7b-adam": partial(transformer_7b, adam=True),
    "edge-vgg": edge_vgg,
    "edge-resnet": edge_resnet,
}
_SIZED: dict[str, Callable[[int], Graph]] = {
    "chain": chain,
    "transformer": transformer,
    "transformer-adam": partial(transformer, adam=True),
    "lstm": lstm,
    "layered": layered,
}


def load(name: str) -> Graph:
    """An example by name, such as `resnet50`, `edge-vgg`, `transformer:LAYERS` or `layered:NODES`."""
    family, _, count = name.partition(":")
    if name in _FIXED:
        return _FIXED[name]()
    if family not in _SIZED:
        raise GraphError(
            unknown(
                "example",
                name,
                [
                    *_FIXED,
                    "chain:N",
                    "transformer:LAYERS",
                    "transformer-adam:LAYERS",
                    "lstm:STEPS",
                    "layered:NODES",
                ],
            )
        )
    if not count.isdecimal() or len(count) > 5:
        raise GraphError(f"The example {name!r} needs a length from 1 to 99999, as in {family}:8.")
    return _SIZED[family](int(count))
