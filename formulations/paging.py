"""The variables and constraints of paging, for the full and for the adaptive models."""

import pyomo.environ as pyo

from remat_opt.formulations.groups import Relation, assign, at_most, binaries, entry, kept_or_made
from remat_opt.scheduling.stages import Stage


def page_in_stages(block: pyo.Block) -> None:
    """A tensor is paged out as soon as it is resident, and paged in at the end of a stage.

    `Ssd[t, i]`: tensor i is on storage when stage t starts.
    """
    last = len(block.layout.runs)
    stored = [(t, i) for t, i in block.S if t < last]
    block.Ssd = binaries(stored)
    block.Min = binaries((t, i) for t, i in stored if (t + 1, i) in block.S)
    block.Mout = binaries((t - 1, i) for t, i in stored)

    @block.Constraint(block.Ssd.index_set())
    def stays_stored(b: pyo.Block, stage: int, tensor: int) -> Relation:
        return b.Ssd[stage, tensor] <= entry(b.Ssd, stage - 1, tensor) + b.Mout[stage - 1, tensor]

    @block.Constraint(block.Min.index_set())
    def paged_in_from_storage(b: pyo.Block, stage: int, tensor: int) -> Relation:
        return b.Min[stage, tensor] <= entry(b.Ssd, stage, tensor)

    @block.Constraint(block.Mout.index_set())
    def paged_out_from_ram(b: pyo.Block, stage: int, tensor: int) -> Relation:
        return b.Mout[stage, tensor] <= kept_or_made(b, stage, tensor)

    limit_storage(block)


def write_transfers(block: pyo.Block, stages: list[Stage]) -> None:
    written = {tensor: number for number, stage in enumerate(stages) for tensor in stage.paged_out}
    assign(block.Mout, lambda t, i: i in stages[t].paged_out)
    assign(block.Min, lambda t, i: i in stages[t].paged_in)
    assign(block.Ssd, lambda t, i: written.get(i, t) < t)


def page_between_points(block: pyo.Block) -> None:
    """A tensor is paged out, if ever, right after its first run; any later stage may page it in."""
    producer = block.problem.producer
    block.Min = binaries(block.S)
    block.Mout = binaries(sorted({(producer[i], i) for _, i in block.S}))

    @block.Constraint(block.Min.index_set())
    def paged_in_from_storage(b: pyo.Block, point: int, tensor: int) -> Relation:
        return b.Min[point, tensor] <= entry(b.Mout, producer[tensor], tensor)

    limit_storage(block)


def limit_storage(block: pyo.Block) -> None:
    """All that is ever paged out fits on the storage."""
    room, size = block.problem.storage_capacity, block.problem.size
    if room is None:
        return
    # In thousandths of the capacity; what cannot fit at all is clipped, and crumbs are dropped.
    share = {
        i: 2e3 if size[i] > 2 * room else 1e3 * size[i] / room for _, i in block.Mout if size[i] > 1e-7 * room
    }
    used = sum(share[i] * written for (_, i), written in block.Mout.items() if i in share)
    block.within_storage = pyo.Constraint(expr=at_most(used, 1e3 * (1 + 1e-7)))
