"""Commands that write a graph file."""

import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from remat_opt._support.units import format_bytes
from remat_opt.cli.output import print_fields
from remat_opt.cli.overwriting import require_new_files
from remat_opt.cli.parsing import size_from
from remat_opt.errors import OptionError

if TYPE_CHECKING:
    from remat_opt.core.graph import Graph

_FACTORY = "A function that returns (model, args), (model, kwargs) or (model, args, kwargs)."


def trace(
    factory: Annotated[str, Argument(metavar="MODULE:FACTORY", help=_FACTORY)],
    output: Annotated[Path, Option(metavar="GRAPH", help="Write the graph here.")] = Path("graph.json"),
    costs: Annotated[str | None, Option(metavar="measure|estimate", help="[default: measure]")] = None,
) -> None:
    """Write the graph of a PyTorch model's training step."""
    from remat_opt.io.formats import require_graph_path

    require_graph_path(output)
    require_new_files([output], [f"{factory.partition(':')[0].replace('.', os.sep)}.py"])
    from remat_opt import torch as frontend

    model, *arguments = _build(factory)
    kwargs = arguments.pop() if isinstance(arguments[-1], Mapping) else None
    graph = frontend.trace(model, arguments[0] if arguments else (), kwargs, costs=costs)
    _save(graph, output)


def convert(
    source: Annotated[Path, Argument(metavar="FILE", help="JSON, GraphML, CSV, TSV, ONNX or TFLite.")],
    output: Annotated[Path, Option(metavar="GRAPH", help="Write node-link JSON here.")] = Path("graph.json"),
    attribute: Annotated[
        list[str] | None,
        Option(metavar="OURS=YOURS", help="The file's name for an attribute: cost_cpu=time."),
    ] = None,
    extra: Annotated[
        list[str] | None, Option(metavar="NAME", help="An attribute that only looks as if it counted.")
    ] = None,
    decimal: Annotated[str | None, Option(metavar=".|,", help="A table's decimal mark.")] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The text's, such as cp1250 or shift_jis.")
    ] = None,
    fixed_ram: Annotated[str | None, Option(metavar="SIZE", help="What is always resident.")] = None,
    seconds_per_cost: Annotated[
        float | None, Option(metavar="S", help="The length of one unit of cost: 1e-3 for milliseconds.")
    ] = None,
    training: Annotated[bool, Option("--training", help="Add a backward pass to an ONNX model.")] = False,
    batch_size: Annotated[int | None, Option(metavar="N", help="An ONNX model's batch.")] = None,
    dimension: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="An open axis of an ONNX model: sequence=128.")
    ] = None,
    weights_in_flash: Annotated[
        bool | None,
        Option(
            "--weights-in-flash/--weights-in-ram",
            help="Whether a model's weights lie outside the budget. [default: only a TFLite model's]",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Write the graph of a model, or of a file that needs help to be read."""
    from remat_opt.io.formats import read_graph, require_graph_path

    require_graph_path(output)
    require_new_files([output], [source])
    pairs = [pair.partition("=") for pair in attribute or ()]
    if not all(theirs for _, _, theirs in pairs):
        raise OptionError("--attribute takes two names. Write it as in cost_cpu=time.")
    names = {ours: theirs for ours, _, theirs in pairs}
    _save(
        read_graph(
            source,
            attributes=names,
            extras=extra or (),
            decimal=decimal,
            encoding=encoding,
            fixed_ram=size_from("--fixed-ram", fixed_ram),
            seconds_per_cost=seconds_per_cost,
            training=training,
            batch_size=batch_size,
            dimensions=_dimensions_from(dimension or []),
            weights_in_flash=weights_in_flash,
        ),
        output,
    )


def _dimensions_from(assignments: list[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for assignment in assignments:
        name, _, size = assignment.rpartition("=")
        if not (name and size.isdecimal()):
            raise OptionError(f"--dimension is {assignment!r}. Give a name and a size, as in sequence=128.")
        if sizes.setdefault(name, int(size)) != int(size):
            raise OptionError(f"--dimension gives {name!r} two sizes. Keep one.")
    return sizes


def _save(graph: "Graph", output: Path) -> None:
    from remat_opt.io import write_graph

    write_graph(graph, output)
    print_fields(
        [
            ("graph", output),
            ("operations", len(graph.operations) - len(graph.stored)),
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
