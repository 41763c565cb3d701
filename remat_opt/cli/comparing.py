"""Commands that compare budgets and methods, and draw plans."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from remat_opt._support.files import require_writable
from remat_opt._support.units import format_bytes, format_cost
from remat_opt.cli import options
from remat_opt.cli.output import print_json, print_table
from remat_opt.cli.parsing import constraints_from, storage_from
from remat_opt.errors import OptionError, unknown

if TYPE_CHECKING:
    from remat_opt.studies.sweeps import Sweep

_PLOTS = ("tradeoff", "ram", "lifetimes", "matrices", "graph")


def sweep(
    graphs: Annotated[list[str], Argument(metavar="GRAPH...", help="Graph files, or example:NAME.")],
    budgets: Annotated[list[str], Option("--budgets", "--budget", metavar="B,B", help="As in 90%,70%,8GiB.")],
    methods: Annotated[list[str] | None, Option("--methods", "--method", metavar="M,M")] = None,
    solvers: Annotated[list[str] | None, Option("--solvers", "--solver", metavar="S,S")] = None,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="For each cell. [default: 60]")
    ] = None,
    gap: options.Gap = None,
    seed: options.Seed = None,
    work_limit: options.WorkLimit = None,
    reorder: options.Reorder = False,
    objective: options.Objective = "time",
    max_slowdown: options.MaxSlowdown = None,
    storage: options.Storage = None,
    storage_capacity: options.StorageCapacity = None,
    seconds_per_cost: options.SecondsPerCost = None,
    overlap: options.Overlap = None,
    constraints: options.Constraints = None,
    workers: Annotated[int | None, Option(metavar="N", help="[default: one for each core]")] = None,
    executor: Annotated[str, Option(metavar="local|ray")] = "local",
    ray_address: Annotated[str | None, Option(metavar="ADDRESS", help="The cluster to join.")] = None,
    output: Annotated[Path | None, Option(metavar="TABLE", help="Write .csv or .json.")] = None,
    journal: Annotated[
        Path | None, Option(metavar="FILE", help="Save each cell here, and resume. [default: TABLE.journal]")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Solve graphs x budgets x methods x solvers."""
    from remat_opt.studies import sweeps
    from remat_opt.studies.sweeps.table import require_table_path

    if output is not None:
        require_table_path(output)
        journal = journal or output.with_name(f"{output.name}.journal")
    with _progress_bar() as progress:
        table = sweeps.sweep(
            graphs,
            _split(budgets),
            _split(methods or []),
            _split(solvers or ["highs"]),
            reorder=reorder,
            objective=objective,
            max_slowdown=max_slowdown,
            storage=storage_from(storage, storage_capacity, seconds_per_cost),
            overlap=overlap,
            constraints=constraints_from(constraints),
            time_limit=time_limit,
            gap=gap,
            seed=seed,
            work_limit=work_limit,
            workers=workers,
            executor=executor,
            ray_address=ray_address,
            journal=journal,
            progress=progress,
        )
    if output is not None:
        table.save(output)
    if as_json:
        print_json(table.to_dict())
    else:
        _print_sweep(table)
    raise Exit(0 if any(row.cost is not None for row in table) else 1)


def plot(
    kind: Annotated[str, Argument(metavar="KIND", help=", ".join(_PLOTS))],
    source: Annotated[str, Argument(metavar="GRAPH|SWEEP", help="For tradeoff, a sweep saved as JSON.")],
    output: Annotated[Path, Option(metavar="FILE", help="Write .png, .svg or .pdf; for graph, also .dot.")],
    plan: Annotated[Path | None, Argument(metavar="[PLAN]", help="For ram, lifetimes and matrices.")] = None,
) -> None:
    """Draw a sweep, a plan or a graph."""
    if kind not in _PLOTS:
        raise OptionError(unknown("plot", kind, _PLOTS))
    if plan is None and kind not in ("tradeoff", "graph"):
        raise OptionError(f"The plot {kind!r} shows a plan. Give its file after the graph.")
    require_writable(output)
    from remat_opt import plot as plots
    from remat_opt.io.plans import read_plan
    from remat_opt.studies.sweeps import read_sweep

    if kind == "tradeoff":
        plots.tradeoff(read_sweep(source), output)
    else:
        draw = plots.dot if kind == "graph" and output.suffix.lower() == ".dot" else getattr(plots, kind)
        draw(source, None if plan is None else read_plan(plan), output)


def _split(values: list[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",")]


def _print_sweep(table: "Sweep") -> None:
    def shown(value: float | None, form: Callable[[float], str]) -> str:
        return "" if value is None else form(value)

    header = (
        "graph",
        "budget",
        "method",
        "status",
        "cost",
        "overhead",
        "peak",
        "bound",
        "vars",
        "build s",
        "solve s",
        "",
    )
    print_table(
        header,
        (
            (
                row.graph,
                row.asked,
                row.method if row.solver is None else f"{row.method}/{row.solver}",
                row.status,
                shown(row.cost, format_cost),
                shown(row.overhead, "{:.2%}".format),
                shown(row.peak_ram, format_bytes),
                shown(row.lower_bound, format_cost),
                row.variables,
                shown(row.build_seconds, "{:.2f}".format),
                shown(row.solve_seconds or row.seconds, "{:.2f}".format),
                row.message
                if row.status == "error"
                else "knee"
                if marks["knee"]
                else "front" * marks["pareto"],
            )
            for row, marks in zip(table, table.records(), strict=True)
        ),
    )


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("sweeping", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
