"""Commands that compare budgets and methods, and draw plans."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from remat_opt._support.signals import interruptible, interruption
from remat_opt._support.units import format_bytes, format_cost
from remat_opt.cli import options
from remat_opt.cli.output import counting_cells, print_json, print_table, shown_as
from remat_opt.cli.overwriting import require_new_files
from remat_opt.cli.parsing import constraints_from, journal_for, split_at_commas, storage_from
from remat_opt.errors import OptionError, unknown

if TYPE_CHECKING:
    from remat_opt.studies.sweeps import Sweep

_PLOTS = ("tradeoff", "profile", "ram", "lifetimes", "lanes", "matrices", "graph")


@interruptible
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
    channels: options.Channels = None,
    overlap: options.Overlap = None,
    constraints: options.Constraints = None,
    workers: options.Workers = None,
    executor: options.Executor = "local",
    ray_address: options.RayAddress = None,
    output: options.TableOutput = None,
    journal: options.Journal = None,
    as_json: options.Json = False,
) -> None:
    """Solve graphs x budgets x methods x solvers."""
    from remat_opt.studies import sweeps

    journal = journal_for(output, journal)
    require_new_files([output, journal], [*graphs, *(constraints or ())])
    with counting_cells() as progress:
        table = sweeps.sweep(
            graphs,
            split_at_commas(budgets),
            split_at_commas(methods or []),
            split_at_commas(solvers or ["highs"]),
            reorder=reorder,
            objective=objective,
            max_slowdown=max_slowdown,
            storage=storage_from(storage, storage_capacity, seconds_per_cost),
            channels=channels,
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
    is_whole = interruption().cause is None  # or else the journal has the cells, and an earlier table stays
    if output is not None and is_whole:
        table.save(output)
    if as_json:
        print_json(table.to_dict())
    else:
        _print_sweep(table)
    raise Exit(0 if any(row.cost is not None for row in table) else 1)


def plot(
    kind: Annotated[str, Argument(metavar="KIND", help=", ".join(_PLOTS))],
    source: Annotated[str, Argument(metavar="GRAPH|SWEEP", help="For tradeoff and profile, a JSON table.")],
    output: Annotated[Path, Option(metavar="FILE", help="Write .png, .svg or .pdf; for graph, also .dot.")],
    plan: Annotated[Path | None, Argument(metavar="[PLAN]", help="For a plot of a plan.")] = None,
) -> None:
    """Draw a sweep, a plan or a graph."""
    if kind not in _PLOTS:
        raise OptionError(unknown("plot", kind, _PLOTS))
    if plan is None and kind not in ("tradeoff", "profile", "graph"):
        raise OptionError(f"The plot {kind!r} shows a plan. Give its file after the graph.")
    require_new_files([output], [source, plan])
    from remat_opt import plot as plots
    from remat_opt.io.plans import read_plan
    from remat_opt.plot.canvas import require_drawable
    from remat_opt.studies.sweeps import read_sweep

    is_dot = kind == "graph" and output.suffix.lower() == ".dot"
    if not is_dot:
        require_drawable(output)
    if kind in ("tradeoff", "profile"):
        getattr(plots, kind)(read_sweep(source), output)
    else:
        draw = plots.dot if is_dot else getattr(plots, kind)
        draw(source, None if plan is None else read_plan(plan), output)


def _print_sweep(table: "Sweep") -> None:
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
                shown_as(row.cost, format_cost),
                shown_as(row.overhead, "{:.2%}".format),
                shown_as(row.peak_ram, format_bytes),
                shown_as(row.lower_bound, format_cost),
                row.variables,
                shown_as(row.build_seconds, "{:.2f}".format),
                shown_as(row.solve_seconds or row.seconds, "{:.2f}".format),
                row.message
                if row.status == "error"
                else "knee"
                if marks["knee"]
                else "front" * marks["pareto"],
            )
            for row, marks in zip(table, table.records(), strict=True)
        ),
    )
