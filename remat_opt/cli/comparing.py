"""Commands that compare budgets and methods, and draw plans."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from remat_opt._support.signals import interruptible, interruption
from remat_opt._support.units import format_bytes, format_cost
from remat_opt.cli import options
from remat_opt.cli.output import (
    counting_cells,
    live_progress,
    print_fields,
    print_json,
    print_table,
    shown_as,
)
from remat_opt.cli.overwriting import require_new_files
from remat_opt.cli.parsing import constraints_from, journal_for, method_from, split_at_commas, storage_from
from remat_opt.errors import OptionError, unknown

if TYPE_CHECKING:
    from remat_opt.studies.fronts import Front
    from remat_opt.studies.sweeps import Sweep

_PLOTS = ("front", "tradeoff", "profile", "ram", "lifetimes", "lanes", "matrices", "graph")


@interruptible
def front(
    graph: options.GraphArgument,
    least: Annotated[str, Option(metavar="B", help="The smallest budget, in bytes or as a share.")] = "40%",
    most: Annotated[str, Option(metavar="B", help="The largest.")] = "100%",
    method: options.Method = None,
    solver: options.Solver = None,
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="For it all. [default: 60]")] = None,
    gap: Annotated[float, Option(metavar="G", help="The relative gap to prove at every budget.")] = 0.005,
    seed: options.Seed = None,
    threads: options.Threads = None,
    reorder: options.Reorder = False,
    objective: options.Objective = "time",
    max_slowdown: options.MaxSlowdown = None,
    storage: options.Storage = None,
    storage_capacity: options.StorageCapacity = None,
    seconds_per_cost: options.SecondsPerCost = None,
    channels: options.Channels = None,
    overlap: options.Overlap = None,
    constraints: options.Constraints = None,
    method_options: options.MethodOptions = None,
    output: Annotated[Path | None, Option(metavar="FRONT", help="Write it, with its plans, as JSON.")] = None,
    picture: Annotated[Path | None, Option("--plot", metavar="FILE", help="Draw .png, .svg or .pdf.")] = None,
    as_json: options.Json = False,
) -> None:
    """Find the least cost at every budget of a range."""
    require_new_files([output, picture], [graph, *(constraints or ())])
    from remat_opt import plot as plots
    from remat_opt.plot.canvas import require_drawable
    from remat_opt.studies import fronts

    if picture is not None:
        require_drawable(picture)
    device = storage_from(storage, storage_capacity, seconds_per_cost)
    with live_progress(lambda x: f"{len(x.plans)} plans, widest gap {x.gap:.2%}") as progress:
        answer = fronts.front(
            graph,
            least,
            most,
            method_from(method, method_options, device or channels),
            solver=solver,
            gap=gap,
            time_limit=time_limit,
            reorder=reorder,
            objective=objective,
            max_slowdown=max_slowdown,
            storage=device,
            overlap=overlap,
            channels=channels,
            constraints=constraints_from(constraints),
            threads=threads,
            seed=seed,
            progress=progress,
        )
    if output is not None:
        answer.save(output)
    if picture is not None:
        plots.front(answer, picture)
    if as_json:
        print_json(answer.to_dict())
    else:
        _print_front(answer)
    raise Exit(0 if answer.plans else 1)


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
    source: Annotated[str, Argument(metavar="GRAPH|FRONT|SWEEP", help="The file to draw.")],
    output: Annotated[Path, Option(metavar="FILE", help="Write .png, .svg or .pdf; for graph, also .dot.")],
    plan: Annotated[Path | None, Argument(metavar="[PLAN]", help="For a plot of a plan.")] = None,
) -> None:
    """Draw a front, a sweep, a plan or a graph."""
    if kind not in _PLOTS:
        raise OptionError(unknown("plot", kind, _PLOTS))
    if plan is None and kind not in ("front", "tradeoff", "profile", "graph"):
        raise OptionError(f"The plot {kind!r} shows a plan. Give its file after the graph.")
    require_new_files([output], [source, plan])
    from remat_opt import plot as plots
    from remat_opt.io.plans import read_plan
    from remat_opt.plot.canvas import require_drawable
    from remat_opt.studies.sweeps import read_sweep

    is_dot = kind == "graph" and output.suffix.lower() == ".dot"
    if not is_dot:
        require_drawable(output)
    if kind == "front":
        plots.front(source, output)
    elif kind in ("tradeoff", "profile"):
        getattr(plots, kind)(read_sweep(source), output)
    else:
        draw = plots.dot if is_dot else getattr(plots, kind)
        draw(source, None if plan is None else read_plan(plan), output)


def _print_front(answer: "Front") -> None:
    starts = [answer.at(max(plan.budget or 0, answer.least)) for plan in answer.plans]
    rows = [(answer._share(x.budget or 0), format_cost(x.cost or 0), f"{x.overhead:.2%}") for x in starts]
    if rows:
        print_table(("from", "cost", "overhead"), rows)
        print()
    print_fields(answer._summary())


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
