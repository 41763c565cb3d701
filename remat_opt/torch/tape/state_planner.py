"""Whether a step's state is paged, and how the room is divided between that state and the activations."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from remat_opt.core.graph import Graph
from remat_opt.engine.counting import fullest_moment
from remat_opt.errors import NoPlanError
from remat_opt.torch.planning.floor import lighter_remedy
from remat_opt.torch.planning.lowering import Lowered, lower
from remat_opt.torch.planning.program import Program
from remat_opt.torch.settings import Settings
from remat_opt.torch.state import PAGED_STATE, StatePaging
from remat_opt.torch.tape.start import Start
from remat_opt.torch.tensors import page_of, storage_bytes

Plan = Callable[..., Program]  # from a lowered step, a budget and a guide


class StatePlanner:
    """A recording holds whether or not the state is paged, so no step runs again for this."""

    def __init__(self, paging: StatePaging, settings: Settings, kinds: Mapping[str, bool]) -> None:
        self._paging, self._wish, self._kinds = paging, settings.page_state, kinds
        self.waits = False  # for a trace to be tried first
        self.if_paged: Graph | None = None  # of the latest step that had no plan

    def could_fit(self, budget: int | None) -> bool:
        return self.if_paged is not None and fullest_moment(self.if_paged)[0] <= (budget or 0)

    def last_resort(self, start: Start, lowered: Lowered, plan: Plan, *, may_wait: bool) -> Program | None:
        """For a step that has no plan as it is."""
        paged = self._supposing_paged(start, lowered)
        self.if_paged = None if paged is None else paged.graph
        if self.could_fit(start.budget) and not (self.waits and may_wait):
            with suppress(NoPlanError):
                return self._begun(start, plan(paged, start.budget, None))
        return None

    def cheapest(self, start: Start, program: Program, plan: Plan) -> Program:
        """`program` gives the activations all the room that they can use."""
        if self._paging.pool is not None:
            return self._divided(start, program, plan)
        if self._wish and program.plan.overhead and (paged := self._supposing_paged(start, program.lowered)):
            with suppress(NoPlanError):
                other = self._divided(start, plan(paged, start.budget, None), plan)
                if self._seconds(start, other) < (program.plan.cost or 0):
                    return self._begun(start, other)
        return program

    def remedies(self, start: Start, graph: Graph) -> list[str]:
        if start.members.has_lazy:
            return [
                "Call the model once before it has a budget, so that its lazy modules have their weights."
            ]
        if self.if_paged is not None:
            return lighter_remedy("Paging the weights, gradients and optimizer state", self.if_paged, graph)
        if any(page_of(x) and storage_bytes(x) > 2 * x.nbytes for x in start.parameters):
            return [
                "Weights that share a storage are paged as one. Give each its own: p.data = p.data.clone()."
            ]
        footprint, is_parallel = start.footprint, start.members.is_parallel
        reason = "Under DDP or FSDP they cannot be." if is_parallel else "Leave out page_state=False."
        is_barred = start.budget is not None and (self._wish is False or is_parallel)
        if is_barred and 2 * (footprint.total + footprint.trained) > fullest_moment(graph)[0]:
            return [f"Weights, gradients and optimizer state take most of that, and are not paged. {reason}"]
        return []

    def _divided(self, start: Start, program: Program, plan: Plan) -> Program:
        """Each try halves the activations' room, until that costs more than the reads that it spares."""
        first = program.lowered
        room = program.capacity + first.recording.staying
        while self._seconds(start, program) > (program.plan.cost or 0):
            staying = room - program.peak // 2
            resident = first.recording.resident - first.recording.staying + staying
            tighter = self._lowered(start, first, resident=resident, staying=staying)
            try:
                other = plan(tighter, program.plan.budget, program, persists=False)
            except NoPlanError:
                break
            if self._seconds(start, other) >= self._seconds(start, program):
                break
            program = other
        return program

    def _seconds(self, start: Start, program: Program) -> float:
        lost = self._paging.seconds_lost(start.members.parameters, program.spare, start.device)
        return (program.plan.cost or 0) + lost

    def _supposing_paged(self, start: Start, lowered: Lowered) -> Lowered | None:
        if (paged := start.footprint.if_paged()) is None:
            return None
        return self._lowered(start, replace(lowered, backward=lowered.backward.paged()), resident=paged.total)

    def _lowered(self, start: Start, old: Lowered, *, resident: int, staying: int = 0) -> Lowered:
        recording = replace(old.recording, resident=resident, staying=staying)
        return lower(recording, old.backward, start.name, old.beside, **self._kinds)

    def _begun(self, start: Start, program: Program) -> Program:
        start.footprint.begin_paging()
        self._paging.begin_step(math.inf, is_trained=True)
        parts = start.footprint.parts()
        parts[PAGED_STATE] += program.lowered.recording.staying
        return replace(program, parts=parts)
