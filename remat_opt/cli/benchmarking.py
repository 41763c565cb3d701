"""The command `bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from remat_opt._support.signals import interruptible, interruption
from remat_opt._support.units import format_cost
from remat_opt.cli import options
from remat_opt.cli.output import counting_cells, print_json, print_table, shown_as
from remat_opt.cli.overwriting import require_new_files
from remat_opt.cli.parsing import constraints_from, journal_for, split_at_commas, storage_from

if TYPE_CHECKING:
    from remat_opt.studies.standings import Benchmark, Standing


@interruptible
def bench(
    graphs: Annotated[
        list[str] | None,
        Argument(metavar="[GRAPH]...", help="Graph files, or example:NAME. [default: the suite]"),
    ] = None,
    budgets: Annotated[
        list[str] | None, Option("--budgets", metavar="B,B", help="[default: 80%,60%]")
    ] = None,
    formulations: Annotated[
        list[str] | None, Option("--formulations", metavar="F,F", help="[default: all]")
    ] = None,
    solvers: Annotated[list[str] | None, Option("--solvers", metavar="S,S", help="[default: highs]")] = None,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="For each solve, and each relaxation. [default: 4]")
    ] = None,
    gap: options.Gap = None,
    seed: options.Seed = None,
    objective: Annotated[
        str | None, Option(metavar="time|energy", help="[default: energy where the graph has it]")
    ] = None,
    storage: options.Storage = None,
    storage_capacity: options.StorageCapacity = None,
    seconds_per_cost: options.SecondsPerCost = None,
    constraints: options.Constraints = None,
    workers: options.Workers = None,
    executor: options.Executor = "local",
    ray_address: options.RayAddress = None,
    output: options.TableOutput = None,
    journal: options.Journal = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the performance profile as .png, .svg or .pdf.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure formulations x solvers: model size, LP bound, times, status and gap."""
    from remat_opt.studies.bench import bench as measure

    journal = journal_for(output, journal)
    require_new_files([output, journal, profile], [*(graphs or ()), *(constraints or ())])
    if profile is not None:
        from remat_opt.plot.canvas import require_drawable

        require_drawable(profile)
    with counting_cells() as progress:
        table = measure(
            graphs or None,
            budgets and split_at_commas(budgets),
            formulations and split_at_commas(formulations),
            split_at_commas(solvers or ["highs"]),
            objective=objective,
            storage=storage_from(storage, storage_capacity, seconds_per_cost),
            constraints=constraints_from(constraints),
            time_limit=time_limit,
            gap=gap,
            seed=seed,
            workers=workers,
            executor=executor,
            ray_address=ray_address,
            journal=journal,
            progress=progress,
        )
    is_whole = interruption().cause is None  # or else the journal has the cells, and an earlier table stays
    if output is not None and is_whole:
        table.save(output)
    if profile is not None and is_whole:
        from remat_opt import plot

        plot.profile(table, profile)
    if as_json:
        print_json({**table.to_dict(), "standings": [standing._asdict() for standing in table.standings()]})
    else:
        _print_rows(table)
        print()
        _print_standings(table.standings())


def _print_rows(table: "Benchmark") -> None:
    def above_base(value: float | None, base: float | None) -> str:
        return f"{value / base - 1:.3%}" if value is not None and base else shown_as(value, format_cost)

    header = (
        "graph",
        "budget",
        "formulation",
        "status",
        "overhead",
        "bound",
        "LP bound",
        "gap",
        "vars",
        "rows",
    )
    print_table(
        (*header, "build s", "solve s", ""),
        (
            (
                row.graph,
                row.asked,
                f"{row.method}/{row.solver}",
                row.status,
                *(above_base(value, row.base_cost) for value in (row.cost, row.lower_bound, row.lp_bound)),
                shown_as(row.gap, "{:.3%}".format),
                row.variables,
                row.constraints,
                *(shown_as(seconds, "{:.2f}".format) for seconds in (row.build_seconds, row.solve_seconds)),
                row.message if row.status == "error" else "time limit" if row.timed_out else "",
            )
            for row in table
        ),
    )


def _print_standings(standings: "list[Standing]") -> None:
    def time_ratio(standing: "Standing") -> str:
        if standing.time_ratio is None:
            return ""
        if not standing.capped:
            return f"{standing.time_ratio:.3g}"
        return (
            f"over {standing.time_ratio:.3g}: {standing.capped} of {standing.timed} runs hit the time limit"
        )

    first = standings[0].entry
    print_table(
        (
            "formulation",
            "cases",
            "plans",
            "proven",
            "median s",
            "longest s",
            f"cost / {first}",
            f"time / {first}",
        ),
        (
            (
                *standing[:4],
                *(shown_as(x, "{:.2f}".format) for x in (standing.median_seconds, standing.longest_seconds)),
                shown_as(standing.cost_ratio, "{:.4f}".format),
                time_ratio(standing),
            )
            for standing in standings
        ),
    )
