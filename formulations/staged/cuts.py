"""Cuts against solutions that break a limit by less than the solver's tolerance."""

from itertools import pairwise

import numpy as np

from remat_opt.encodings.stages import last_uses
from remat_opt.formulations.context import Relation, Term
from remat_opt.formulations.costs import smallest_cover
from remat_opt.formulations.staged.model import StagedModel
from remat_opt.formulations.staged.values import read_stages


def cut_off_overflows(m: StagedModel) -> bool:
    """Forbid a cover wherever RAM overflows: not all its tensors are resident while that operation runs."""
    problem, stages, cuts = m.problem, read_stages(m), []
    for t, (stage, following) in enumerate(pairwise(stages)):
        last_use, staying = last_uses(problem, stage.runs), following.kept - stage.paged_in
        for k in sorted(stage.runs):
            resident = {
                i: problem.size[i]
                for i in staying | last_use.keys()
                if (m.maker[i] <= k if m.maker[i] in stage.runs else i in stage.kept)
                and (i in staying or last_use[i] >= k)
            }
            room = (
                int(problem.capacities[k != t][t] if m.frontier else problem.capacity) - problem.workspace[k]
            )
            if sum(resident.values()) > room:
                cover = smallest_cover(resident, room)
                cuts.append(sum(_resident(m, t, i, k) for i in cover) + m.R[t, k] <= len(cover))
    return _add(m, cuts)


def cut_off_extras(m: StagedModel) -> bool:
    """Forbid the solved runs and transfers together, if they break a cap or the limit on time or storage."""
    problem, families = m.problem, (m.R, m.Mout, m.Min)
    taken = [family.chosen() for family in families]
    time = sum(
        times[item] for indices, times in zip(taken, problem.times, strict=True) for _, item in indices
    )
    stored, room = (
        sum(problem.storage_sizes[i] for i in {i for _, i in m.Mout.chosen()}),
        problem.storage_capacity,
    )
    reruns, page_outs = (
        np.bincount([item for _, item in indices], minlength=len(prices))
        for indices, prices in zip(taken[:2], problem.times, strict=False)
    )
    keeps_caps = (problem.limits.use_of_caps(reruns - 1, page_outs) <= problem.limits.matrix.at_most).all()
    if keeps_caps and time <= problem.time_cap and (room is None or stored <= room):
        return False
    together = [family[index] for family, indices in zip(families, taken, strict=True) for index in indices]
    return _add(m, [sum(together) <= len(together) - 1])


def _resident(m: StagedModel, t: int, i: int, k: int) -> Term:
    """Whether tensor i is resident while operation k runs in stage t."""
    return m.S[t, i] + m.R[t, m.maker[i]] - m.freed(t, i, before=k) if m.maker[i] <= k else m.S[t, i]


def _add(m: StagedModel, cuts: list[Relation]) -> bool:
    known = len(m.block.component("exact_fit") or ())

    @m.constraint(range(known, known + len(cuts)))
    def exact_fit(number: int) -> Relation:
        return cuts[number - known]

    return bool(cuts)
