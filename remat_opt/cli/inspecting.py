"""Commands that report on graphs, plans and the installation."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated

import typer

from remat_opt._support.units import format_bytes, format_cost
from remat_opt.cli import options
from remat_opt.cli.output import print_fields, print_json, print_table
from remat_opt.cli.parsing import constraints_from


def check(
    graph: options.GraphArgument,
    plan: options.PlanArgument,
    budget: Annotated[
        str | None, typer.Option(metavar="B", help="In place of the plan's own budget.")
    ] = None,
    constraints: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="In place of the plan's own constraints.")
    ] = None,
    channels: Annotated[
        int | None, typer.Option(metavar="1|2", help="Time its transfers on these, in place of its own rule.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Replay a plan, and say whether it is valid."""
    from remat_opt.analysis.simulate import simulate
    from remat_opt.io.plans import read_plan

    saved = read_plan(plan)
    replay = simulate(graph, saved, budget, channels=channels, constraints=constraints_from(constraints))
    message = replay.message
    if saved.schedule is None:
        message = f"The file holds no schedule: its status is {saved.status}."
    elif (
        replay.valid
        and channels is None
        and saved.cost is not None
        and not math.isclose(saved.cost, replay.cost, rel_tol=1e-9)
    ):
        message += f" The cost that the file states, {format_cost(saved.cost)}, is not what it costs here."
    message = f"{message} {replay._caveat}".rstrip()
    if as_json:
        fields = {name: getattr(replay, name) for name in ("valid", "bad_step", "cost", "peak_ram")}
        overhead = replay.overhead if math.isfinite(replay.overhead) else None
        print_json({**fields, "overhead": overhead, "timing": replay.timing._asdict(), "message": message})
    else:
        print_fields([("status", "valid" if replay.valid else "invalid")])
        if replay._complete:
            print_fields(
                [("peak RAM", format_bytes(replay.peak_ram)), ("overhead", f"{replay.overhead:.3%}")]
            )
            rules = replay._problem.rules
            print_fields(
                [("cost" if rules.objective == "time" else "cost (energy)", format_cost(replay.cost))]
            )
            print_fields([("time", replay.timing._on(rules.channels))] if rules.channels else [])
        print_fields([("note", message)])
    raise typer.Exit(0 if replay.valid else 1)


def info(graph: options.GraphArgument, as_json: options.Json = False) -> None:
    """Describe a graph: its size, its cost, and the range of useful budgets."""
    from remat_opt.core.graph import numbered
    from remat_opt.io.sources import as_graph

    loaded = as_graph(graph)
    counts = {
        "name": loaded.name,
        "operations": len(loaded.operations) - len(loaded.stored),
        "tensors": len(loaded),
        "edges": len(loaded.edges),
        "outputs": sum(node.output for node in loaded.nodes),
        "run_once": int((~numbered(loaded).arrays.recomputable).sum()) - len(loaded.stored),
        **({"stored": len(loaded.stored)} if loaded.stored else {}),
    }
    floor, unit = loaded.fixed_ram + numbered(loaded).least_ram, loaded.seconds_per_cost
    if as_json:
        sizes = {"fixed_ram": loaded.fixed_ram, "base_peak": loaded.base_peak, "ram_floor": floor}
        sizes |= {"stored_bytes": loaded.stored_bytes} if loaded.stored else {}
        print_json({**counts, "base_cost": loaded.base_cost, "seconds_per_cost": unit, **sizes})
        return
    print_fields((name.replace("_", " "), value) for name, value in counts.items())
    print_fields(
        [
            ("base cost", format_cost(loaded.base_cost)),
            (
                "cost unit",
                "not stated" if unit is None else f"{unit:g} s, so {unit * loaded.base_cost:.4g} s in all",
            ),
            ("fixed RAM", format_bytes(loaded.fixed_ram)),
            *[("stored size", format_bytes(loaded.stored_bytes))] * bool(loaded.stored),
            ("base peak", f"{format_bytes(loaded.base_peak)} with nothing recomputed"),
            ("RAM floor", f"{format_bytes(floor)}; no schedule peaks lower"),
        ]
    )


def solvers(as_json: options.Json = False) -> None:
    """List the solvers known by name, best first, and the controls each honours."""
    from remat_opt.solvers import SOLVERS

    specs = SOLVERS.values()
    if as_json:
        print_json(
            [
                {"name": s.name, "installed": s.installed, "controls": [*s.controls], "install": s.install}
                for s in specs
            ]
        )
        return
    print_table(
        ("solver", "installed", "honours"),
        ((s.name, "yes" if s.installed else f"no: {s.install}", ", ".join(s.controls)) for s in specs),
    )


def methods(as_json: options.Json = False) -> None:
    """List the formulations and heuristics, with the options that --set takes."""
    from remat_opt.methods.table import METHODS, method_for

    rows = [
        (
            name,
            "formulation" if method_for(method).uses_solver else "heuristic",
            (type(method).__doc__ or "").partition("\n")[0],
            [field.name for field in dataclasses.fields(method)],  # type: ignore[arg-type]
        )
        for name, method in METHODS.items()
    ]
    header = ("name", "kind", "summary", "options")
    if as_json:
        print_json([dict(zip(header, row, strict=True)) for row in rows])
    else:
        print_table(header, ((*row[:3], ", ".join(row[3])) for row in rows))


def explain(
    graph: options.GraphArgument,
    plan: options.PlanArgument,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="The most rows in each table.")] = 15,
    as_json: options.Json = False,
) -> None:
    """Show what a plan holds at its peak, and what it recomputes or pages."""
    from remat_opt.analysis.explain import explain as explain_plan
    from remat_opt.io.plans import read_plan
    from remat_opt.io.sources import as_graph

    loaded, saved = as_graph(graph), read_plan(plan)
    told = explain_plan(loaded, saved)
    if as_json:
        lists = {
            name: [row._asdict() for row in getattr(told, name)]
            for name in ("resident", "recomputed", "paged")
        }
        print_json(vars(told) | lists)
        return
    doing = f"{told.running.action} {loaded.node(told.running.node).label}"
    print_fields(
        [
            (
                "peak RAM",
                f"{format_bytes(told.peak_ram)} at step {told.peak_step}, {doing}",
            ),
            ("fixed RAM", format_bytes(told.fixed_ram)),
            ("workspace", format_bytes(told.workspace)),
        ]
    )
    tables: dict[tuple[str, ...], list[tuple[object, ...]]] = {
        ("resident at the peak", "size"): [
            (loaded.node(n).label, format_bytes(size)) for n, size in told.resident
        ]
    }
    for title, extras in (("recomputed", told.recomputed), ("paged", told.paged)):
        tables[
            title,
            "times" if title == "recomputed" else "reads",
            "cost" if saved.objective == "time" else "energy",
        ] = [(loaded.node(n).label, times, format_cost(cost)) for n, times, cost in extras]
    for header, rows in tables.items():
        if rows:
            print()
            print_table(header, rows[:top] + [(f"and {len(rows) - top} more",)] * (len(rows) > top))
