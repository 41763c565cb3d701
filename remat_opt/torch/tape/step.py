"""One call of the model: its table, its recorder, and the prediction of its backward pass."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from remat_opt.torch.planning.program import Program
from remat_opt.torch.planning.records import Backward, Recording
from remat_opt.torch.private.autograd import next_sequence_number
from remat_opt.torch.private.modes import unrecorded, unseen_by_dynamo, without_function_modes
from remat_opt.torch.private.tensors import strongly, version_of
from remat_opt.torch.runtime.slots import GONE
from remat_opt.torch.runtime.table import Table
from remat_opt.torch.splitting import gradient_target
from remat_opt.torch.tape.autograd_graph import AutogradGraph
from remat_opt.torch.tape.backward import Predictor
from remat_opt.torch.tape.calls import Caller
from remat_opt.torch.tape.catalog import Catalog
from remat_opt.torch.tape.follower import Follower
from remat_opt.torch.tape.pricing import NodePricer
from remat_opt.torch.tape.recorder import Recorder
from remat_opt.torch.tape.saved import Saved
from remat_opt.torch.tape.scribe import Scribe
from remat_opt.torch.tape.start import Start
from remat_opt.torch.tape.tape import Tape
from remat_opt.torch.tensors import tensors_in

_ref = weakref.ref


class Step:
    """`guide` is a similar step's program. If this one `follows` it, only the calls that it reruns are noted."""

    def __init__(
        self, start: Start, table: Table, catalog: Catalog, guide: Program | None, *, follows: bool
    ) -> None:
        self.table, self.catalog, self.guide, self._start = table, catalog, guide, start
        self.follower = Follower(table, start.footprint, is_shared=start.budget is not None)
        self.tape = Tape(table, start.footprint, self.follower.saved)
        self.scribe = Scribe(
            self.tape, catalog, start.members, {} if guide is None else guide.guide, start.top
        )
        self.is_whole = not follows  # every call is on its tape
        self.has_departed = False
        self._recorder: Recorder | None = None
        self._sizes: Any = iter(())
        self._append = self.follower.saved.append
        self._survivors: list[weakref.ref[torch.Tensor]] = []  # weakly, since they hold this step's nodes
        self.before_custom: Callable[[], None] = lambda: None

    def run(self, call: Callable[[], Any], *, is_watched: bool = False) -> Any:
        """A step that fits as it is, is only `watched`: it gets a recorder if it saves more than its guide did."""
        self.scribe.set_capacity()
        self.follower.stand_in = self._unpack_now
        if is_watched and self.guide is not None:
            self._sizes, pack = iter(self.guide.lowered.recording.saved_elements), self._watch
        else:
            recorder = self._new_recorder(None if self.is_whole else self.guide)
            pack = recorder.caller.pack
            if self._start.members.has_script:  # no function mode sees into TorchScript
                call = lambda call=call: recorder.opened(call, (), {})  # noqa: E731
        try:
            # A backward pass inside this one must run on this thread, which has the recorder.
            with (
                torch.autograd.graph.saved_tensors_hooks(pack, Saved.unpack),
                torch.autograd.set_multithreading_enabled(False),
            ):
                return call()
        finally:
            self.follower.stand_in = None
            if self._recorder is not None:
                self._close(self._recorder)

    def _new_recorder(self, program: Program | None) -> Recorder:
        caller = Caller(self.tape, self.scribe, self.follower, program)
        recorder = self._recorder = Recorder(caller, self.tape, self.scribe, self.before_custom)
        recorder.begin()
        return recorder

    def _close(self, recorder: Recorder) -> None:
        recorder.end()
        tape = self.tape
        with unrecorded():
            survivors, slots = tape.close()
            if tape.is_following and self.guide is not None:
                lowered, known = self.guide.lowered, self.guide.lowered.recording
                is_alike = len(self.table.slots) == len(known.sizes) and len(tape.saved) == len(
                    known.saved_slots
                )
                if slots - lowered.outputs or not is_alike or tape.copies > known.copies:
                    recorder.caller.depart()
                    survivors += tape.close()[0]
        tape.depart = GONE  # or the two would wait for the garbage collector
        self._survivors = [*map(_ref, survivors)]
        self.has_departed = not self.is_whole and not tape.is_following
        if not tape.is_following:
            tape.footprint.count_members()

    @unseen_by_dynamo
    def _watch(self, tensor: torch.Tensor) -> Saved:
        if tensor.numel() > next(self._sizes, -1):
            return self._pack_in_full(tensor)
        saved = Saved()
        saved.counter = saved.tensor = tensor if tensor.is_leaf else tensor.detach()
        saved.version, saved.sequence, saved.follower = (
            version_of(tensor),
            next_sequence_number(),
            self.follower,
        )
        self._append(_ref(saved))
        return saved

    def _pack_in_full(self, tensor: torch.Tensor) -> Saved:
        if self._recorder is None:
            self._sizes = iter(())
            with without_function_modes():
                self.tape.catch_up()
        return (self._recorder or self._new_recorder(None)).caller.pack(tensor)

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
        results = [gradient_target(x) for x in tensors_in(returned)]
        loss = returned.get("loss") if loss_only and isinstance(returned, Mapping) else None
        survivors = [
            *results,
            *(x for survivor in self._survivors if (x := strongly(survivor())) is not None),
        ]
        first = 0 if self.scribe.has_other_threads else self._start.sequence
        return AutogradGraph(first, [loss] if isinstance(loss, torch.Tensor) else results, survivors)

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
        return (
            lines,
            tuple(recording.entries),
            tuple(recording.sizes),
            tuple(recording.releases),
            saved,
            graph.key(),
            totals,
        )

    def predict(
        self, graph: AutogradGraph, capacity: float, *, adds_to_existing: bool, hooks_free: bool
    ) -> Backward:
        """Price the backward pass, and measure what is new in it within `capacity`."""
        entries, sequences = self.scribe.recording.entries, self.scribe.sequences

        def layer_of(sequence: int) -> str:
            return (
                entries[min(bisect_right(sequences, sequence), len(entries) - 1)].name[0] if entries else ""
            )

        # Unpacking what other hooks hold would run their code.
        pricer = NodePricer(
            self.catalog, self.follower, capacity, may_run=not self.scribe.recording.has_other_hooks
        )
        predictor = Predictor(
            graph,
            pricer.price,
            layer_of,
            self.table.device,
            is_sharded=self.tape.footprint.is_sharded,
            adds_to_existing=adds_to_existing,
            hooks_free=hooks_free,
        )
        return predictor.predict(self.saved())
