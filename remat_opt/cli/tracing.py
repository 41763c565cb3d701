"""The command that turns a PyTorch model into a graph file."""

import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from remat_opt.cli.output import print_fields
from remat_opt.errors import OptionError
from remat_opt.files import require_writable
from remat_opt.units import format_bytes

_FACTORY = "A function that returns (model, args), (model, kwargs) or (model, args, kwargs)."


def trace(
    factory: Annotated[str, Argument(metavar="MODULE:FACTORY", help=_FACTORY)],
    output: Annotated[Path, Option(metavar="GRAPH", help="Write the graph here.")] = Path("graph.json"),
    costs: Annotated[str | None, Option(metavar="measure|estimate", help="[default: measure]")] = None,
) -> None:
    """Write the graph of a PyTorch model's training step."""
    require_writable(output)
    from remat_opt import torch as frontend
    from remat_opt.io import write_graph

    model, *arguments = _build(factory)
    kwargs = arguments.pop() if isinstance(arguments[-1], Mapping) else None
    graph = frontend.trace(model, arguments[0] if arguments else (), kwargs, costs=costs)
    write_graph(graph, output)
    print_fields(
        [
            ("graph", output),
            ("operations", len(graph.operations)),
            ("base peak", format_bytes(graph.base_peak)),
        ]
    )


def _build(factory: str) -> tuple[Any, ...]:
    module, _, name = factory.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        built = getattr(importlib.import_module(module), name)()
    except Exception as error:  # the user's own code may raise anything
        raise OptionError(
            f"Cannot call {factory!r} ({type(error).__name__}: {error}). Give module:function."
        ) from error
    if not isinstance(built, tuple) or len(built) not in (2, 3):
        raise OptionError(f"{factory!r} returned a {type(built).__name__}. It must be: {_FACTORY}")
    return built
