"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

GraphArgument = Annotated[str, Argument(metavar="GRAPH", help="A graph file, or example:NAME.")]
PlanArgument = Annotated[Path, Argument(metavar="PLAN", help="A plan file.")]
_BUDGET_HELP = "Bytes (8000000, 8GiB) including fixed RAM, or a share of the activation peak (70%)."
Budget = Annotated[str, Option(metavar="B", help=_BUDGET_HELP)]
Method = Annotated[str | None, Option(metavar="M", help="A formulation or heuristic. [default: adaptive]")]
Solver = Annotated[str | None, Option(metavar="S", help="See `remat-opt solvers`. [default: highs]")]
TimeLimit = Annotated[float | None, Option(metavar="SECONDS", help="For the whole solve. [default: 60]")]
Gap = Annotated[float | None, Option(metavar="G", help="The relative gap to prove. [default: 0.0001]")]
Seed = Annotated[int | None, Option(metavar="N", help="The random seed.")]
Threads = Annotated[int | None, Option(metavar="N", help="The most cores to use.")]
WorkLimit = Annotated[float | None, Option(metavar="W", help="A repeatable limit, of about W seconds.")]
Reorder = Annotated[bool, Option("--reorder", help="Let first runs leave the given order.")]
Objective = Annotated[str, Option(metavar="time|energy", help="What to minimise.")]
MaxSlowdown = Annotated[float | None, Option(metavar="X", help="The most time, as a multiple of the base.")]
MaxOverhead = Annotated[float | None, Option(metavar="X", help="The most extra time: 0.1 is 10%.")]
MethodOptions = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="An option of the method, as in paging=false."),
]
Storage = Annotated[
    str | None,
    Option(metavar="NAME", help="Page to nvme, pcie, cortex-m0, cortex-m4, raspberry-pi-4 or jetson-tx2."),
]
StorageCapacity = Annotated[str | None, Option(metavar="SIZE", help="The most that the storage holds.")]
SecondsPerCost = Annotated[
    float | None,
    Option(metavar="S", help="The length of one unit of cost_cpu, for --storage. [default: the graph's]"),
]
Channels = Annotated[
    int | None,
    Option(
        metavar="1|2",
        help="Transfers run beside compute: in one queue, or in one each way. [default: 1 under energy]",
    ),
]
Overlap = Annotated[
    bool | None,
    Option(
        "--overlap/--no-overlap", help="In place of channels: idealise transfers as free, or let them block."
    ),
]
Constraints = Annotated[
    list[Path] | None, Option(metavar="FILE", help="A JSON list of constraints; may be repeated.")
]
Workers = Annotated[int | None, Option(metavar="N", help="[default: one for each core]")]
Executor = Annotated[str, Option(metavar="local|ray")]
RayAddress = Annotated[str | None, Option(metavar="ADDRESS", help="The cluster to join.")]
TableOutput = Annotated[Path | None, Option("--output", metavar="TABLE", help="Write .csv or .json.")]
Journal = Annotated[
    Path | None, Option(metavar="FILE", help="Save each cell here, and resume. [default: TABLE.journal]")
]
PlanOutput = Annotated[Path | None, Option("--output", metavar="PLAN", help="Write the plan here.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
