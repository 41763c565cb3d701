"""The variables and constraints of the full models, which have a stage for each operation.

`Free_E[t, i, k]`: tensor i is freed right after operation k runs in stage t. `U[t, k]`: the RAM in
use while k runs, less its workspace.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import pyomo.environ as pyo

from remat_opt.clock import check_time
from remat_opt.errors import OptionError
from remat_opt.formulations.groups import (
    Amount,
    Pair,
    Relation,
    Term,
    assign,
    at_most,
    binaries,
    carry_over,
    chosen,
    entry,
    kept_or_made,
    require_inputs,
    smallest_overflow,
)
from remat_opt.problem import Problem
from remat_opt.scheduling.stages import Stage, empty_stages, last_uses
from remat_opt.units import require_number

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
                if tensor not in staying and problem.size[tensor]:
                    freed_after.setdefault((stage, tensor), []).append(operation)
    return StageLayout(runs, [*kept, outputs], freed_after)


def _horizons(problem: Problem, recompute: bool) -> tuple[list[int], list[int]]:
    """The last stage that can have a use for a rerun of each operation, and for each tensor."""
    needed_until = problem.arrays.last_read.tolist()
    rerun_until = [-1] * problem.operation_count
    for operation in reversed(range(problem.operation_count)):
        if recompute and problem.arrays.recomputable[operation]:
            rerun_until[operation] = max(needed_until[tensor] for tensor in problem.results[operation])
            for tensor in problem.inputs[operation]:
                needed_until[tensor] = max(needed_until[tensor], rerun_until[operation])
    return rerun_until, needed_until


def add_variables(block: pyo.Block, layout: StageLayout, *, relaxed: bool) -> None:
    block.layout = layout
    block.R = binaries(((t, v) for t, runs in enumerate(layout.runs) for v in runs), relaxed=relaxed)
    block.S = binaries(((t, i) for t, kept in enumerate(layout.kept) for i in kept), relaxed=relaxed)
    # Binary R and S leave no gain in a fractional free, so the solver need not branch on it.
    frees = ((t, i, k) for (t, i), after in layout.freed_after.items() for k in after)
    block.Free_E = binaries(frees, relaxed=True, dimen=3)
    block.U = pyo.Var(block.R.index_set(), bounds=(0, block.scale.capacity))
    for output in layout.kept[-1]:
        block.S[len(layout.runs), output].fix(1)


def freed(block: pyo.Block, stage: int, tensor: int, before: float = float("inf")) -> Term:
    after = block.layout.freed_after.get((stage, tensor), ())
    return sum(block.Free_E[stage, tensor, operation] for operation in after if operation < before)


def still_resident(block: pyo.Block, stage: int, tensor: int, operation: int) -> Term:
    """Whether a tensor, made no later than `operation`, is resident when that runs."""
    return kept_or_made(block, stage, tensor) - freed(block, stage, tensor, operation)


def left_over(block: pyo.Block, stage: int, tensor: int) -> Term:
    return kept_or_made(block, stage, tensor) - freed(block, stage, tensor)


def require_residency(block: pyo.Block, left: Amount = left_over) -> None:
    """Inputs are there, and kept tensors carry over, net of what was freed.

    Subtracting the frees states the paper's hazards (a later reader, the next stage, a second
    free) in the rows that are needed anyway, and more tightly.
    """
    layout, inputs = block.layout, block.problem.inputs
    reads = [(t, i, v) for t, runs in enumerate(layout.runs) for v in runs for i in inputs[v]]
    require_inputs(block, reads, still_resident)
    carry_over(block, {t + 1: t for t in range(len(layout.runs))}, list(block.S), left)


def restrict_frees(block: pyo.Block) -> None:
    """A tensor is freed only after an operation that runs, and only if it is resident."""

    @block.Constraint(block.Free_E.index_set())
    def freed_after_a_run(b: pyo.Block, stage: int, tensor: int, operation: int) -> Relation:
        return b.Free_E[stage, tensor, operation] <= entry(b.R, stage, operation)

    pages = block.component("Min") is not None  # a page-in would hide a false free from `carry_over`
    uncovered = [(t, i) for t, i in block.layout.freed_after if pages or (t + 1, i) not in block.S]

    @block.Constraint(pyo.Set(initialize=uncovered, dimen=2))
    def freed_if_resident(b: pyo.Block, stage: int, tensor: int) -> Relation:
        return freed(b, stage, tensor) <= kept_or_made(b, stage, tensor)


def account_for_ram(block: pyo.Block) -> None:
    """U, which the budget bounds, starts from the kept tensors, grows by results and shrinks by frees."""
    scale = block.scale
    use = _ram_recurrence(block, entry)

    @block.Constraint(block.R.index_set())
    def ram_in_use(b: pyo.Block, stage: int, operation: int) -> Relation:
        return b.U[stage, operation] == use(stage, operation)

    @block.Constraint(pyo.Set(initialize=[(t, v) for t, v in block.R if scale.workspaces[v]], dimen=2))
    def workspace_fits(b: pyo.Block, stage: int, operation: int) -> Relation:
        return b.U[stage, operation] + scale.workspaces[operation] * b.R[stage, operation] <= scale.capacity


def _ram_recurrence(block: pyo.Block, read: Callable[..., Term]) -> Callable[[int, int], Term]:
    """U[t, k] from the U before it, in variables or in their values, as `read` gives them."""
    problem, layout, size = block.problem, block.layout, block.scale.sizes
    previous = {(t, v): u for t, runs in enumerate(layout.runs) for u, v in pairwise(runs)}

    def use(stage: int, operation: int) -> Term:
        made = sum(size[i] for i in problem.results[operation]) * read(block.R, stage, operation)
        if (stage, operation) not in previous:
            return made + sum(size[i] * read(block.S, stage, i) for i in layout.kept[stage] if size[i])
        before = previous[stage, operation]
        touched = (*problem.inputs[before], *problem.results[before])
        gone = sum(size[i] * read(block.Free_E, stage, i, before) for i in touched if size[i])
        return read(block.U, stage, before) + made - gone

    return use


def fix_frontier(block: pyo.Block) -> None:
    """Stage t runs operation t."""
    for operation in range(block.problem.operation_count):
        block.R[operation, operation].fix(1)


def require_runs(block: pyo.Block, *, sinks_only: bool) -> None:
    """In place of the frontier: operations run in any stage, the run-once ones once and in order."""
    problem, stages = block.problem, range(len(block.layout.runs))
    feeding = {problem.producer[i] for inputs in problem.inputs for i in inputs} if sinks_only else set()
    once = [v for v in range(problem.operation_count) if not problem.arrays.recomputable[v]]

    @block.Constraint([v for v in range(problem.operation_count) if v not in feeding])
    def runs_at_all(b: pyo.Block, operation: int) -> Relation:
        return sum(b.R[t, operation] for t in stages) >= 1

    @block.Constraint(once)
    def runs_once(b: pyo.Block, operation: int) -> Relation:
        return sum(b.R[t, operation] for t in stages) == 1

    @block.Constraint(pyo.Set(initialize=list(pairwise(once)), dimen=2))
    def keeps_its_turn(b: pyo.Block, earlier: int, later: int) -> Relation:
        return at_most(sum(t * b.R[t, earlier] for t in stages), sum(t * b.R[t, later] for t in stages))


def read_stages(block: pyo.Block) -> list[Stage]:
    stages = empty_stages(len(block.layout.kept))
    for field, name in enumerate(("S", "R", "Mout", "Min")):
        for stage, item in chosen(block.component(name)) if block.component(name) is not None else ():
            stages[stage][field].add(item)
    return stages


def write_stages(block: pyo.Block, stages: list[Stage]) -> None:
    """Set S, R, Free_E and U to the values that these stages give them."""
    problem = block.problem
    last_use = [last_uses(problem, stage.runs) for stage in stages]

    def is_kept(t: int, i: int) -> bool:
        return i in stages[t].kept and problem.producer[i] not in stages[t].runs

    def is_freed(t: int, i: int, k: int) -> bool:
        return last_use[t].get(i) == k and (not is_kept(t + 1, i) or i in stages[t].paged_in)

    assign(block.S, is_kept)
    assign(block.R, lambda t, v: v in stages[t].runs)
    assign(block.Free_E, is_freed)
    assign(block.U, _ram_recurrence(block, lambda variable, *index: pyo.value(entry(variable, *index))))


def cut_off_overflows(block: pyo.Block) -> bool:
    """Forbid each set of resident tensors that is over the budget by less than the solver's tolerance."""
    problem, stages, found = block.problem, read_stages(block), False
    for t, (stage, following) in enumerate(pairwise(stages)):
        last_use, staying = last_uses(problem, stage.runs), following.kept - stage.paged_in
        for operation in sorted(stage.runs):
            resident = {
                i: problem.size[i]
                for i in staying | last_use.keys()
                if (
                    problem.producer[i] <= operation if problem.producer[i] in stage.runs else i in stage.kept
                )
                and (i in staying or last_use[i] >= operation)
            }
            room = problem.capacity - problem.workspace[operation]
            if sum(resident.values()) > room:
                cover = smallest_overflow(resident, room)
                together = sum(_resident_at(block, t, tensor, operation) for tensor in cover)
                block.exact_fit.add(together + block.R[t, operation] <= len(cover))
                found = True
    return found


def _resident_at(block: pyo.Block, stage: int, tensor: int, operation: int) -> Term:
    if block.problem.producer[tensor] <= operation:
        return still_resident(block, stage, tensor, operation)
    return entry(block.S, stage, tensor)
