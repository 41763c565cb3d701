"""Commands that make a plan."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from remat_opt.cli import options
from remat_opt.cli.output import live_progress, print_fields, print_json
from remat_opt.files import require_writable

if TYPE_CHECKING:
    from remat_opt.result import Result


def solve(
    graph: options.GraphArgument,
    budget: options.Budget,
    method: options.Method = None,
    solver: options.Solver = None,
    time_limit: options.TimeLimit = None,
    gap: options.Gap = None,
    seed: options.Seed = None,
    threads: options.Threads = None,
    work_limit: options.WorkLimit = None,
    reorder: options.Reorder = False,
    objective: options.Objective = "time",
    max_slowdown: options.MaxSlowdown = None,
    output: options.PlanOutput = None,
    as_json: options.Json = False,
) -> None:
    """Find the cheapest schedule that fits a budget."""
    if output is not None:
        require_writable(output)
    from remat_opt.model import api

    with live_progress() as progress:
        result = api.solve(
            graph,
            budget,
            method,
            solver=solver,
            reorder=reorder,
            objective=objective,
            max_slowdown=max_slowdown,
            time_limit=time_limit,
            gap=gap,
            seed=seed,
            threads=threads,
            work_limit=work_limit,
            progress=progress,
        )
    _deliver(result, output, as_json)


def _deliver(result: "Result", output: Path | None, as_json: bool) -> None:
    if output is not None:
        result.save(output)
    if as_json:
        print_json(result.to_dict())
    else:
        print_fields(result._summary())
    raise typer.Exit(1 if result.schedule is None else 0)
