"""The constraints of Checkmate's MILP. t is a stage, i a tensor, and k an operation.

The paper has separate rows to keep a tensor from being freed while a later operation reads it, while
the next stage keeps it, or twice. Here the frees are subtracted in `require_inputs` and `carry_over`,
which says the same in fewer rows and gives a tighter relaxation.
"""

from itertools import pairwise

from remat_opt.formulations.context import Relation
from remat_opt.formulations.outline import built_in_part
from remat_opt.formulations.staged.model import StagedModel


def advance_frontier(m: StagedModel) -> None:
    """R[t, t] = 1: stage t ends with the first run of operation t."""
    for t in range(m.problem.operation_count):
        m.R[t, t].fix(1)


@built_in_part
def require_inputs(m: StagedModel) -> None:
    """R[t, k] <= S[t, i] + R[t, maker(i)] - the frees of i before k, for each input i of k."""
    R, S, maker = m.R, m.S, m.maker

    @m.constraint((t, i, k) for t, k in R for i in m.inputs[k] if (t, i) in S or not m.layout.extent)
    def input_available(t: int, i: int, k: int) -> Relation:
        return R[t, k] <= S[t, i] + R[t, maker[i]] - m.freed(t, i, before=k)


@built_in_part
def carry_over(m: StagedModel) -> None:
    """S[t, i] <= S[t - 1, i] + R[t - 1, maker(i)] - the frees of i in stage t - 1."""
    R, S, maker = m.R, m.S, m.maker

    @m.constraint(S)
    def carried_over(t: int, i: int) -> Relation:
        return S[t, i] <= S[t - 1, i] + R[t - 1, maker[i]] - m.freed(t - 1, i)


@built_in_part
def restrict_frees(m: StagedModel) -> None:
    """Free_E[t, i, k] <= R[t, k], and the frees of i in stage t <= S[t, i] + R[t, maker(i)]."""
    R, S, Free_E, maker = m.R, m.S, m.Free_E, m.maker

    @m.constraint(Free_E)
    def freed_after_a_run(t: int, i: int, k: int) -> Relation:
        return Free_E[t, i, k] <= R[t, k]

    # `carry_over` implies this row where it has one, unless a page-in can make up for the false free.
    @m.constraint((t, i) for t, i in m.layout.freed_after if m.paging or (t + 1, i) not in S)
    def freed_if_resident(t: int, i: int) -> Relation:
        return m.freed(t, i) <= S[t, i] + R[t, maker[i]]


@built_in_part
def account_for_ram(m: StagedModel) -> None:
    """U[t, first] = sum of size[i] S[t, i] + made[first] R[t, first], and with j the operation before k,
    U[t, k] = U[t, j] - sum of size[i] Free_E[t, i, j] + made[k] R[t, k].
    """
    R, S, U, Free_E, size, runs = m.R, m.S, m.U, m.Free_E, m.size, m.layout.runs
    made = list(map(m.made, range(m.problem.operation_count)))

    @m.constraint((t, runs[t][0]) for t in m.layout.accounted if runs[t])
    def ram_at_first(t: int, k: int) -> Relation:
        return U[t, k] == sum(size[i] * S[t, i] for i in m.layout.kept[t] if size[i]) + made[k] * R[t, k]

    @m.constraint((t, j, k) for t in m.layout.accounted for j, k in pairwise(runs[t]))
    def ram_at_next(t: int, j: int, k: int) -> Relation:
        freed = sum(size[i] * Free_E[t, i, j] for i in (*m.inputs[j], *m.results[j]) if size[i])
        return U[t, k] == U[t, j] - freed + made[k] * R[t, k]


@built_in_part
def fit_budget(m: StagedModel) -> None:
    """U[t, k] + workspace[k] R[t, k] <= the budget. Without a workspace, that is a bound on U."""
    R, U, workspace = m.R, m.U, m.workspace
    for ram in U.values():
        ram.setub(m.budget)

    @m.constraint((t, k) for t, k in U if workspace[k] > 0)
    def workspace_fits(t: int, k: int) -> Relation:
        return U[t, k] + workspace[k] * R[t, k] <= m.budget

    # Implied by the rows above, and written in their place for a stage whose U is left for later.
    @m.constraint(t for t in range(m.problem.operation_count) if (t, t) not in U)
    def first_run_fits(t: int) -> Relation:
        return m.least_ram(t) <= m.budget


@built_in_part
def require_runs(m: StagedModel, *, sinks_only: bool = False) -> None:
    """sum over t of R[t, k] >= 1, in place of the frontier. Run-once operations run once, and in order."""
    R, operations = m.R, range(m.problem.operation_count)
    feeding = {m.maker[i] for inputs in m.inputs for i in inputs} if sinks_only else set()
    once = [k for k in operations if not m.problem.arrays.recomputable[k]]

    @m.constraint(k for k in operations if k not in feeding)
    def runs_at_all(k: int) -> Relation:
        return sum(R[t, k] for t in m.stages) >= 1

    @m.constraint(once)
    def runs_once(k: int) -> Relation:
        return sum(R[t, k] for t in m.stages) == 1

    @m.constraint(pairwise(once))
    def keeps_its_turn(j: int, k: int) -> Relation:
        return sum(t * R[t, j] for t in m.stages) <= sum(t * R[t, k] for t in m.stages)
