"""Lazy rows: finding what a solution of a partly written full model breaks in the whole one.

A solution that breaks nothing solves the whole model, be it of the MILP or of its LP relaxation.
"""

import numpy as np

from remat_opt.core.graph import Floats
from remat_opt.core.tuning import LAZY_NEIGHBOURS
from remat_opt.formulations.staged.layout import Extent, freeable_after
from remat_opt.formulations.staged.model import StagedModel

_TINY = 1e-7


def needed_extent(m: StagedModel) -> Extent | None:
    """A larger extent that rules out the solved values, or None if they hold. It lowers S to what is used."""
    extent = m.layout.extent
    if extent is None:
        return None
    runs = [(t, k, x.value) for (t, k), x in m.R.items() if (x.value or 0) > _TINY]
    if any((t, i) not in m.S for t, k, _ in runs for i in m.inputs[k]):
        return extent._replace(depth=2 * extent.depth)
    by_stage: list[list[tuple[int, float]]] = [[] for _ in m.stages]
    for t, k, share in runs:
        by_stage[t].append((k, share))
    tensors = len(m.size)
    paged_in, paged_out = (family.as_array(len(m.stages), tensors) for family in (m.Min, m.Mout))
    kept = _least_kept(m, by_stage, paged_in, paged_out)
    m.S.assign(lambda t, i: float(kept[t, i]))
    over = [t for t in m.stages if _overflows(m, t, by_stage[t], kept[t], kept[t + 1] - paged_in[t])]
    shifts = range(-LAZY_NEIGHBOURS, LAZY_NEIGHBOURS + 1)
    new = {t + shift for t in set(over) - extent.accounted for shift in shifts}
    return extent._replace(accounted=extent.accounted | new) if new else None


def _least_kept(
    m: StagedModel, runs: list[list[tuple[int, float]]], paged_in: Floats, paged_out: Floats
) -> Floats:
    """S is free of cost, so solvers keep more than they need. This is the least that R leaves needed."""
    kept, graph = np.zeros((len(m.stages) + 1, len(m.size))), m.problem.arrays
    kept[-1] = graph.output
    kept[-1, graph.last_version] = [m.S[len(m.stages), i].value or 0 for i in m.problem.indexed.last_version]
    for t in reversed(m.stages):
        needed = np.maximum(kept[t + 1] - paged_in[t], paged_out[t])
        for k, share in runs[t]:
            needed[list(m.inputs[k])] = np.maximum(needed[list(m.inputs[k])], share)
        for k, share in runs[t]:
            needed[m.results[k]] -= share
        must_stay = m.problem.limits.is_kept & (graph.producer < t) & (t <= graph.last_read)
        kept[t] = np.maximum(needed.clip(0, 1), must_stay)
    return kept


def _overflows(m: StagedModel, t: int, runs: list[tuple[int, float]], kept: Floats, staying: Floats) -> bool:
    """Whether U exceeds the budget though every tensor is freed as early as the rows allow."""
    size, level = np.array(m.size), kept.copy()
    at_first_run, before = (m.scale.room(int(room[t])) + _TINY * m.budget for room in m.problem.capacities)
    ram = float(size @ level)
    if ram > before:
        return True
    for position, (k, share) in enumerate(runs):
        level[m.results[k]] += share
        ram += share * float(size[m.results[k]].sum())
        if ram + share * m.workspace[k] > (at_first_run if k == t else before):
            return True
        for i in freeable_after(m.problem, t, k):
            later = [other_share for other, other_share in runs[position + 1 :] if i in m.inputs[other]]
            freed = max(0.0, min(share, level[i] - max([staying[i], 0.0, *later])))
            level[i] -= freed
            ram -= freed * size[i]
    return False
