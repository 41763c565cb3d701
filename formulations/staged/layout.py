"""Which variables a full model has, and how many it may have."""

from dataclasses import dataclass

from remat_opt._support.clock import check_time
from remat_opt._support.units import require_number
from remat_opt.core.problem import Problem
from remat_opt.encodings.stages import must_keep
from remat_opt.errors import OptionError
from remat_opt.formulations.context import Pair

MAX_OPERATIONS = 400


def require_size(problem: Problem, name: str, limit: int | None, adaptive_form: str) -> None:
    require_number("max_operations", limit, least=1, whole=True)
    count = problem.operation_count
    if limit is not None and count > limit:
        raise OptionError(
            f"{name!r} would need about {3 * count**2:,} variables for {count:,} operations; its limit is "
            f"{limit:,}. Use {adaptive_form!r}, or lift the limit with its option max_operations=None."
        )


@dataclass(frozen=True)
class StageLayout:
    """Which variables exist. `kept` has one more entry than `runs`: the outputs at the end."""

    runs: list[list[int]]  # by stage, in order
    kept: list[list[int]]
    freed_after: dict[Pair, list[int]]  # by stage and tensor: the operations after which it may go


def lay_out(problem: Problem, *, frontier: bool, recompute: bool) -> StageLayout:
    """Under the frontier rule stage t ends with the first run of operation t; otherwise all is open."""
    count = problem.operation_count
    outputs = list(problem.inputs[count])
    stages = range(count + bool(outputs))
    operations, tensors = range(count), range(len(problem.graph))
    if frontier:
        rerun_until, needed_until = _horizons(problem, recompute)
        runs = [[v for v in operations if v == t or v < t <= rerun_until[v]] for t in stages]
        kept = [[i for i in tensors if problem.producer[i] < t <= needed_until[i]] for t in stages]
    else:
        runs = [list(operations) for _ in stages]
        kept = [list(tensors) if t else [] for t in stages]
    freed_after: dict[Pair, list[int]] = {}
    for stage, its_runs in enumerate(runs):
        check_time()
        # Nothing in a stage follows its first run, and what that reads stays until then.
        staying = set(problem.inputs[stage]) if frontier else set()
        for operation in its_runs[:-1]:
            results = problem.results[operation]
            # The only result of a rerun is read or kept, or else the rerun was useless.
            unread = results if len(results) > 1 or not frontier else ()
            for tensor in (*problem.inputs[operation], *unread):
                # A rerun makes a second copy of a result that a constraint keeps.
                is_second_copy = tensor in results and must_keep(problem, stage, tensor)
                if (tensor not in staying or is_second_copy) and problem.size[tensor]:
                    freed_after.setdefault((stage, tensor), []).append(operation)
    return StageLayout(runs, [*kept, outputs], freed_after)


def _horizons(problem: Problem, recompute: bool) -> tuple[list[int], list[int]]:
    """The last stage that can have a use for a rerun of each operation, and for each tensor."""
    needed_until = problem.arrays.last_read.tolist()
    rerun_until = [-1] * problem.operation_count
    for operation in reversed(range(problem.operation_count)):
        if recompute and problem.limits.may_rerun[operation]:
            rerun_until[operation] = max(needed_until[tensor] for tensor in problem.results[operation])
            for tensor in problem.inputs[operation]:
                needed_until[tensor] = max(needed_until[tensor], rerun_until[operation])
    return rerun_until, needed_until
