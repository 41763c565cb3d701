"""Between the values of a full model's variables and the stages of a schedule."""

from remat_opt.core.schedule import Schedule
from remat_opt.encodings.stages import (
    Stage,
    empty_stages,
    last_uses,
    must_keep,
    schedule_from_stages,
    stages_of,
)
from remat_opt.formulations.staged.channels import assign_away
from remat_opt.formulations.staged.model import StagedModel


def read_stages(m: StagedModel) -> list[Stage]:
    stages = empty_stages(len(m.layout.kept))
    for t, i in m.S.chosen():
        stages[t].kept.add(i)
    for t, k in m.R.chosen():
        stages[t].runs.add(k)
    for t, i in m.Mout.chosen():
        stages[t].paged_out.add(i)
    for t, i in m.Min.chosen():
        stages[t].paged_in.add(i)
    return stages


def write_schedule(m: StagedModel, schedule: Schedule) -> Schedule | None:
    """Set every variable to the schedule's value. Returns what they then stand for, if it has such stages."""
    problem, stages = m.problem, stages_of(m.problem, schedule)
    if m.frontier and any(t not in stages[t].runs for t in range(problem.operation_count)):
        return None
    for t, stage in enumerate(stages):
        stage.kept.difference_update(i for k in stage.runs for i in m.results[k])
        stage.kept.update(i for i in problem.limits.kept if must_keep(problem, t, i))
    m.S.assign(lambda t, i: i in stages[t].kept)
    m.R.assign(lambda t, k: k in stages[t].runs)
    if not m.is_outline:
        _write_the_rest(m, stages)
        return schedule_from_stages(problem, read_stages(m))
    for name, field in (("R", "runs"), ("S", "kept")):
        for (t, item), x in m.decisions()[name].items():
            if x.fixed and x.value != (item in getattr(stages[t], field)):
                return None
    return schedule_from_stages(problem, stages)


def _write_the_rest(m: StagedModel, stages: list[Stage]) -> None:
    last_use = [last_uses(m.problem, stage.runs) for stage in stages]
    written = {i: t for t, stage in enumerate(stages) for i in stage.paged_out}

    def is_freed(t: int, i: int, k: int) -> bool:
        if k == m.maker[i] and k in stages[t].runs and must_keep(m.problem, t, i):
            return True  # the second copy
        return last_use[t].get(i) == k and (i not in stages[t + 1].kept or i in stages[t].paged_in)

    m.Free_E.assign(is_freed)
    m.Mout.assign(lambda t, i: i in stages[t].paged_out)
    m.Min.assign(lambda t, i: i in stages[t].paged_in)
    m.Ssd.assign(lambda t, i: written.get(i, t) < t)
    ram = _ram_in_use(m)
    m.U.assign(lambda t, k: ram[t, k])
    assign_away(m)
    m.assign_counters()


def _ram_in_use(m: StagedModel) -> dict[tuple[int, int], float]:
    change = dict.fromkeys(m.R, 0.0)  # after each operation
    for t, i, k in m.Free_E.chosen():
        change[t, k] -= m.size[i]
    ram, level = {}, [0.0] * len(m.layout.kept)
    for t, i in m.S.chosen():
        level[t] += m.size[i]
    for (t, k), runs in m.R.items():
        if runs.value:
            level[t] += m.made(k)
        ram[t, k] = level[t]
        level[t] += change[t, k]
    return ram
