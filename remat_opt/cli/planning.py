"""Commands that make a plan."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from remat_opt._support.signals import interruptible
from remat_opt._support.units import format_bytes
from remat_opt.cli import options
from remat_opt.cli.output import live_progress, print_fields, print_json
from remat_opt.cli.overwriting import require_new_files
from remat_opt.cli.parsing import constraints_from, method_from, storage_from

if TYPE_CHECKING:
    from remat_opt.core.result import Result


@interruptible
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
    order: Annotated[str, typer.Option(metavar="given|list", help="The order to start from.")] = "given",
    objective: options.Objective = "time",
    max_slowdown: options.MaxSlowdown = None,
    storage: options.Storage = None,
    storage_capacity: options.StorageCapacity = None,
    seconds_per_cost: options.SecondsPerCost = None,
    channels: options.Channels = None,
    overlap: options.Overlap = None,
    constraints: options.Constraints = None,
    method_options: options.MethodOptions = None,
    output: options.PlanOutput = None,
    as_json: options.Json = False,
) -> None:
    """Find the cheapest schedule that fits a budget."""
    require_new_files([output], [graph, *(constraints or ())])
    from remat_opt.api import solve as api

    device = storage_from(storage, storage_capacity, seconds_per_cost)
    with live_progress() as progress:
        result = api.solve(
            graph,
            budget,
            method_from(method, method_options, device or channels),
            solver=solver,
            reorder=reorder,
            order=order,
            objective=objective,
            max_slowdown=max_slowdown,
            storage=device,
            channels=channels,
            overlap=overlap,
            constraints=constraints_from(constraints),
            time_limit=time_limit,
            gap=gap,
            seed=seed,
            threads=threads,
            work_limit=work_limit,
            progress=progress,
        )
    _deliver(result, output, as_json)


@interruptible
def min_memory(
    graph: options.GraphArgument,
    max_overhead: options.MaxOverhead = None,
    method: options.Method = None,
    solver: options.Solver = None,
    time_limit: options.TimeLimit = None,
    gap: Annotated[
        float | None, typer.Option(metavar="G", help="The relative gap on the peak. [default: 0]")
    ] = None,
    seed: options.Seed = None,
    reorder: options.Reorder = False,
    storage: options.Storage = None,
    storage_capacity: options.StorageCapacity = None,
    seconds_per_cost: options.SecondsPerCost = None,
    channels: options.Channels = None,
    constraints: options.Constraints = None,
    method_options: options.MethodOptions = None,
    output: options.PlanOutput = None,
    as_json: options.Json = False,
) -> None:
    """Find the lowest peak at which a graph runs."""
    require_new_files([output], [graph, *(constraints or ())])
    from remat_opt.studies import least_memory

    device = storage_from(storage, storage_capacity, seconds_per_cost)
    with live_progress():
        answer = least_memory.min_memory(
            graph,
            max_overhead,
            method=method_from(method, method_options, device or channels),
            solver=solver,
            reorder=reorder,
            storage=device,
            channels=channels,
            constraints=constraints_from(constraints),
            time_limit=time_limit,
            gap=gap,
            seed=seed,
        )
    peak, bound = format_bytes(answer.peak_ram), format_bytes(answer.peak_bound)
    headline = f"{peak}, {answer.status}; none peaks below {bound}"
    figures = {"status": answer.status, "peak_ram": answer.peak_ram, "peak_bound": answer.peak_bound}
    _deliver(answer.plan, output, as_json, ("least memory", headline), figures)


@interruptible
def max_batch(
    graph: options.GraphArgument,
    budget: options.Budget,
    batch_size: Annotated[
        int, typer.Option(metavar="N", help="The batch that the graph was measured at.")
    ] = 1,
    max_overhead: options.MaxOverhead = None,
    method: options.Method = None,
    solver: options.Solver = None,
    time_limit: options.TimeLimit = None,
    seed: options.Seed = None,
    reorder: options.Reorder = False,
    storage: options.Storage = None,
    storage_capacity: options.StorageCapacity = None,
    seconds_per_cost: options.SecondsPerCost = None,
    channels: options.Channels = None,
    constraints: options.Constraints = None,
    method_options: options.MethodOptions = None,
    output: options.PlanOutput = None,
    graph_output: Annotated[
        Path | None,
        typer.Option(metavar="GRAPH", help="Write the graph at that batch, which the plan is for."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Find the largest batch that fits, by default for one extra forward pass."""
    require_new_files([output, graph_output], [graph, *(constraints or ())])
    from remat_opt.io.formats import require_graph_path, write_graph
    from remat_opt.studies import largest_batch

    if graph_output is not None:
        require_graph_path(graph_output)
    device = storage_from(storage, storage_capacity, seconds_per_cost)
    with live_progress():
        answer = largest_batch.max_batch(
            graph,
            budget,
            batch_size,
            max_overhead=max_overhead,
            method=method_from(method, method_options, device or channels),
            solver=solver,
            reorder=reorder,
            storage=device,
            channels=channels,
            constraints=constraints_from(constraints),
            time_limit=time_limit,
            seed=seed,
        )
    if graph_output is not None:
        write_graph(answer.graph, graph_output)
    headline = (
        f"{answer.batch_size}, {answer.status}; none fits above {answer.batch_bound}, "
        f"and {answer.plain_batch_size} with nothing recomputed"
    )
    names = ("status", "batch_size", "batch_bound", "plain_batch_size", "gain")
    _deliver(
        answer.plan, output, as_json, ("largest batch", headline), {n: getattr(answer, n) for n in names}
    )


def _deliver(
    plan: "Result",
    output: Path | None,
    as_json: bool,
    headline: tuple[str, str] | None = None,
    figures: dict[str, object] | None = None,
) -> None:
    if output is not None:
        plan.save(output)
    if as_json:
        print_json(plan.to_dict() if figures is None else {**figures, "plan": plan.to_dict()})
    else:
        print_fields([headline, *plan._summary()] if headline else plan._summary())
    raise typer.Exit(1 if plan.schedule is None else 0)
