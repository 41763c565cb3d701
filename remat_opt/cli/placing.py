"""The command that gives a plan addresses."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from remat_opt._support.files import replacing
from remat_opt._support.signals import interruptible
from remat_opt.cli import options
from remat_opt.cli.output import live_progress, print_error, print_fields, print_json
from remat_opt.cli.overwriting import require_new_files
from remat_opt.errors import NoPlanError, OptionError


@interruptible
def place(
    graph: options.GraphArgument,
    plan: Annotated[
        Path | None, Argument(metavar="[PLAN]", help="A plan file. [default: the least RAM with no reruns]")
    ] = None,
    output: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Write .json, .tflite or a C header .h; may be repeated."),
    ] = None,
    alignment: Annotated[
        int | None, Option(metavar="N", help="Divides every offset. [default: 64, or 16 for TFLite]")
    ] = None,
    budget: Annotated[
        str | None, Option(metavar="B", help="For the arena and fixed RAM. [default: the plan's own]")
    ] = None,
    replan: Annotated[bool, Option(help="Plan again with less if the arena is over the budget.")] = True,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="For packing and planning again. [default: 60]")
    ] = None,
    prefix: Annotated[str, Option(metavar="NAME", help="Starts every name in the header.")] = "remat",
    model: Annotated[
        Path | None, Option(metavar="FILE", help="The model that a graph file came from, for its weights.")
    ] = None,
    plan_output: Annotated[
        Path | None, Option(metavar="PLAN", help="Write the plan that was placed, which may be a new one.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Give every tensor of a plan an offset in one arena."""
    from remat_opt.io.plans import read_plan
    from remat_opt.io.program import program_of
    from remat_opt.io.sources import as_graph
    from remat_opt.placement import place as api
    from remat_opt.placement.models import require_tflite
    from remat_opt.placement.result import require_format

    if plan is not None and plan.suffix.lower() in (".h", ".onnx", ".tflite"):
        raise OptionError(
            f"{plan} is where the plan belongs. Give the graph or model first, then a plan if you have one, "
            "and name what to write with --output."
        )
    outputs = output or []
    for path in outputs:
        require_format(path, prefix)
    require_new_files([*outputs, plan_output], [graph, plan, model])
    given, loaded = None if plan is None else read_plan(plan), as_graph(graph)
    if any(path.suffix.lower() == ".tflite" for path in outputs):
        require_tflite(program_of(loaded))
    try:
        with live_progress():
            placement = api.place(
                loaded, given, alignment, budget=budget, replan=replan, time_limit=time_limit
            )
    except NoPlanError as error:
        print_error(str(error))
        raise Exit(1) from None

    contents = {path: placement._content_for(path, prefix, model) for path in outputs}
    if plan_output is not None:
        contents[plan_output] = f"{json.dumps(placement.plan.to_dict(), allow_nan=False)}\n".encode()
    with ExitStack() as stack:  # they belong together, so none is replaced until all are written
        for path, content in contents.items():
            stack.enter_context(replacing(path)).write_bytes(content)
    if as_json:
        print_json(placement.to_dict())
    else:
        print_fields(placement._summary() + [("wrote", str(path)) for path in contents])
