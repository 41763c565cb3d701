"""One call of the model: its table, its recorder, and the prediction of its backward pass."""

import sys
import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.autograd import set_multithreading_enabled
from torch.autograd.graph import saved_tensors_hooks

from remat_opt._support.garbage import pausing_collection
from remat_opt.torch.generators import Seeds
from remat_opt.torch.planning.program import Program
from remat_opt.torch.planning.records import Backward, Recording
from remat_opt.torch.private.autograd import intercepting, not_intercepted
from remat_opt.torch.private.checkpoints import has_own_hooks
from remat_opt.torch.private.modes import enter_beneath, leave, unrecorded
from remat_opt.torch.private.modules import keeping_fast_paths
from remat_opt.torch.private.tensors import strongly
from remat_opt.torch.runtime.slots import GONE
from remat_opt.torch.runtime.table import Table
from remat_opt.torch.splitting import Catcher, gradient_target
from remat_opt.torch.tape.autograd_graph import AutogradGraph
from remat_opt.torch.tape.backward import Predictor, Storing
from remat_opt.torch.tape.calls import Caller
from remat_opt.torch.tape.catalog import Catalog
from remat_opt.torch.tape.checkpointing import Checkpoints, in_place_of_checkpoints
from remat_opt.torch.tape.follower import Follower
from remat_opt.torch.tape.pricing import NodePricer
from remat_opt.torch.tape.recorder import Recorder
from remat_opt.torch.tape.saved import Saved
from remat_opt.torch.tape.scribe import Scribe
from remat_opt.torch.tape.side_effects import Attributes
from remat_opt.torch.tape.start import Start
from remat_opt.torch.tape.tape import Tape
from remat_opt.torch.tensors import tensors_in

MANY_NODES = 10_000  # a longer step is planned call by call, to keep its records small


class Step:
    """`guide` is a similar step's program. A step that `follows` it notes only the calls that it reruns.

    Between `begin` and `end`, its modes see every call. The rest is in force only `inside`, so that the
    caller's own contexts may open and close meanwhile.
    """

    def __init__(
        self, start: Start, table: Table, catalog: Catalog, guide: Program | None, *, follows: bool
    ) -> None:
        self.table, self.catalog, self.guide, self.start = table, catalog, guide, start
        self.follower = Follower(table, start.footprint, is_shared=start.budget is not None)
        self.tape = Tape(table, start.footprint, self.follower.saved)
        self.scribe = Scribe(self.tape, catalog, start.members, guide.guide if guide else {})
        self.is_whole = not follows  # every call is on its tape
        self.has_departed = self.is_rehearsal = False
        self.checkpoints = Checkpoints(start.members.buffers, start.device)
        self.seeds: Seeds | None = None  # as they were, if it may be taken back
        self._attributes: Attributes | None = None  # likewise
        self._survivors: list[weakref.ref[torch.Tensor]] = []  # weakly, since they hold this step's nodes

    def begin(self, catcher: Catcher | None, *, is_watched: bool) -> None:
        """A step that fits is only `watched`. Its recorder begins if it saves more than its guide did."""
        self.scribe.set_capacity()
        self.follower.stand_in = self._unpack_now
        caller = Caller(self.tape, self.scribe, self.follower, None if self.is_whole else self.guide)
        self._catcher, self._is_watched = catcher, is_watched
        self._recorder = Recorder(caller, self.tape, self.scribe, catcher and catcher.before_custom)
        if is_watched:
            caller.on_departure = self._recorder.begin
        else:
            enter_beneath(self._recorder, lowest=True)
        if catcher is not None:
            catcher.policy.scribe, self.scribe.recording.choices = self.scribe, catcher.policy.choices
            enter_beneath(catcher)

    def inside(self, call: Callable[[], Any], *, is_module: bool = True) -> Any:
        recorder, self.scribe.top = self._recorder, id(sys._getframe())
        if is_module and self.start.members.has_script and not self._is_watched:
            call = partial(recorder.opened, call, (), {})  # no function mode sees into TorchScript
        with (
            nullcontext() if has_own_hooks() else saved_tensors_hooks(recorder.caller.pack, Saved.unpack),
            in_place_of_checkpoints(self.checkpoints),
            keeping_fast_paths() if is_module and not self.start.is_training else nullcontext(),
            set_multithreading_enabled(False),  # a backward pass in here must run on the recorder's thread
            intercepting(self._catcher and recorder.apply_unrecorded if self._is_watched else recorder.apply),
            nullcontext() if self.is_whole else pausing_collection(),  # it would promote each note
        ):
            return call()

    def end(self, *, has_failed: bool) -> None:
        recorder, catcher = self._recorder, self._catcher
        try:
            if not has_failed and self.checkpoints.owed:
                self.inside(self.checkpoints.repeat_writes)
            if catcher is not None:
                self.inside(partial(catcher.end, has_failed=has_failed), is_module=False)
        finally:
            if catcher is not None:
                leave(catcher)
            with not_intercepted():
                if not (self._is_watched and self.tape.is_following):
                    self._close(recorder)
            self.follower.stand_in = recorder.caller.on_departure = None  # no cycles
            self.tape.depart = GONE

    def note_attributes(self, arguments: Sequence[Any]) -> None:
        if self.seeds is not None:
            self._attributes = Attributes(self.start.members.roots, arguments)

    @property
    def forward_peak(self) -> int:
        return self.scribe.peak + self.start.footprint.total

    @property
    def can_be_taken_back(self) -> bool:
        return self._may_run_again and self.tape.can_be_taken_back

    @property
    def _may_run_again(self) -> bool:
        """A lazy module keeps the weights that it drew, so a second run would draw other numbers."""
        return self.seeds is not None and (self.is_rehearsal or not self.start.members.has_lazy)

    def take_back(self) -> bool:
        """Put buffers, arguments, attributes and generators back as they were, if that can be done."""
        for state in (None if self.start.members.has_lazy else self.seeds, self._attributes):
            if state is not None:
                state.restore()
        return self._may_run_again and self.tape.take_back()

    def _close(self, recorder: Recorder) -> None:
        recorder.end()
        tape = self.tape
        with unrecorded():
            survivors, slots = tape.close()
            if tape.is_following and self.guide is not None:
                lowered, known = self.guide.lowered, self.guide.lowered.recording
                counts = len(self.table.slots), len(tape.saved)
                is_alike = counts == (len(known.sizes), len(known.saved_slots))
                if slots - lowered.outputs or not is_alike or tape.copies > known.copies:
                    recorder.caller.depart()
                    survivors += tape.close()[0]
        self._survivors = [*map(weakref.ref, survivors)]
        self.has_departed = not self.is_whole and not tape.is_following
        if not tape.is_following:
            tape.footprint.count_members()

    def _unpack_now(self, saved: Saved) -> torch.Tensor:
        """For a backward pass inside the forward pass. The model then holds the value again."""
        slot = saved.slot
        if slot is None:
            return saved.tensor
        with unrecorded():
            tensor = self.follower.restored(saved)
            self.tape.lend(slot)
        self.scribe.recording.reread.add(slot.number)
        return tensor.data

    def saved(self) -> list[Saved]:
        return [saved for reference in self.follower.saved if (saved := reference()) is not None]

    def autograd_graph(self, returned: Any, *, loss_only: bool) -> AutogradGraph:
        results = [x for each in tensors_in(returned) for x in gradient_target(each)]
        loss = returned.get("loss") if loss_only and isinstance(returned, Mapping) else None
        survivors = [*results, *(x for each in self._survivors if (x := strongly(each())) is not None)]
        first = 0 if self.scribe.has_other_threads else self.start.sequence
        return AutogradGraph(
            first, gradient_target(loss) if isinstance(loss, torch.Tensor) else results, survivors
        )

    def finish(self) -> Recording:
        recording = self.scribe.finish()
        for saved in self.saved():  # a write in place may have moved it on
            if saved.slot is not None and saved.ordinal < len(recording.saved_slots):
                recording.saved_slots[saved.ordinal] = saved.slot.number
        return recording

    def key(self, recording: Recording, graph: AutogradGraph) -> Hashable:
        """Equal for steps that have the same `Graph`."""
        saved = tuple([(x.ordinal, x.slot.number) for x in self.saved() if x.slot is not None])
        lines = tuple([(x.func, x.traits, x.stop, x.saved) for x in recording.lines])
        totals = recording.resident, self.tape.footprint.gradients, recording.copies
        values = tuple(recording.entries), tuple(recording.sizes), tuple(recording.releases)
        return lines, values, saved, graph.key(), totals, str(recording.choices)

    def predict(self, graph: AutogradGraph, capacity: float, storing: Storing, *, may_join: bool) -> Backward:
        """Price the backward pass, and measure what is new in it within `capacity`."""
        entries, sequences = self.scribe.recording.entries, self.scribe.sequences

        def layer_of(sequence: int) -> str:
            position = min(bisect_right(sequences, sequence), len(entries) - 1)
            return entries[position].name[0] if entries else ""

        # Unpacking what other hooks hold would run their code.
        may_run = not self.scribe.recording.has_other_hooks
        pricer = NodePricer(self.catalog, self.follower, capacity, may_run=may_run)
        call_of = partial(bisect_right, sequences) if may_join and len(graph.nodes) > MANY_NODES else None
        predictor = Predictor(graph, pricer.price, layer_of, self.table.device, storing, call_of)
        return predictor.predict(self.saved())
