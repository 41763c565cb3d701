"""A recorded step with its plan, laid out for the steps that follow it."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

from remat_opt.core.result import Result
from remat_opt.torch.planning.directions import Directions, directions_for
from remat_opt.torch.planning.fitting import at_stops, reruns_in
from remat_opt.torch.planning.lowering import Lowered
from remat_opt.torch.planning.records import BARE, DROP, HELD, IN_FULL, KEEP, KEEP_AND_PAGE, PAGE, PLAIN, Line
from remat_opt.torch.runtime.slots import COMPUTE, Name


@dataclass(eq=False)
class Program:
    lowered: Lowered
    plan: Result
    found_bytes: int  # the part of `fixed_ram` that was only found while it ran
    parts: dict[str, int]  # of all that is resident, by what the user would call them
    adds_gradients: bool  # to those of earlier steps

    @cached_property
    def directions(self) -> Directions:
        lowered = self.lowered
        assert self.plan.schedule is not None
        slots = {name: slot for slot, name in enumerate(lowered.ids)}
        groups = {lowered.ids[group[-1].first]: group for group in lowered.groups}
        work = {
            point: [(groups if action == "compute" else slots)[str(name)] for action, name in steps]
            for point, steps in at_stops(lowered.graph, reruns_in(self.plan.schedule)).items()
        }
        return directions_for(lowered.backward, lowered.recording.sizes, work)

    @cached_property
    def fates(self) -> list[int]:
        """By slot."""
        kept, paged = self.directions.kept, self.directions.paged
        choices = ((DROP, KEEP), (PAGE, KEEP_AND_PAGE))
        return [choices[x in paged][x in kept] for x in range(len(self.lowered.ids))]

    @cached_property
    def guide(self) -> dict[Name, list[int]]:
        """The same by an operation's name, for a step that takes another path."""
        recording = self.lowered.recording
        entries = (x for x in recording.entries if recording.reread.isdisjoint(range(x.first, x.stop)))
        return {x.name: self.fates[x.first : x.stop] for x in entries}

    @cached_property
    def noted(self) -> set[int]:
        """The slots that the plan reruns, and those without which a saved one would be lost."""
        recording, fates, noted = self.lowered.recording, self.fates, set[int]()
        steps = (x for stop in self.directions.stops for x in stop.instructions if x.action == COMPUTE)
        needed = {slot for step in steps for slot in step.slots}
        needed |= {slot for slot in recording.saved_slots if slot >= 0 and fates[slot] == DROP}
        for entry in reversed(recording.entries):
            if entry.may_rerun and not needed.isdisjoint(slots := range(entry.first, entry.stop)):
                noted.update(slots)
                needed.update(x for x in entry.inputs if fates[x] == DROP)
        return noted

    @cached_property
    def slotted(self) -> list[bool]:
        """By ordinal: whether a saved tensor needs a slot, to be dropped or to set off instructions."""
        saved, stops = self.lowered.recording.saved_slots, self.directions.stops
        setting_off = {stop.saved[0] for stop in stops if stop.instructions or stop.is_custom if stop.saved}
        pages = bool(self.directions.paged)
        return [x >= 0 and (pages or x in self.noted or i in setting_off) for i, x in enumerate(saved)]

    @cached_property
    def most_bytes(self) -> list[int]:
        """By ordinal: the largest tensor that may be saved as it is."""
        pairs = zip(self.slotted, self.lowered.recording.saved_bytes, strict=True)
        return [-1 if has_slot else size for has_slot, size in pairs]

    @cached_property
    def saved_as_they_are(self) -> set[int]:
        pairs = zip(self.lowered.recording.saved_slots, self.slotted, strict=True)
        return {x for x, has_slot in pairs if not has_slot} - self.lowered.outputs

    @cached_property
    def lines(self) -> list[Line]:
        """The last is no call's, and stands for the end."""
        recording, lines = self.lowered.recording, list[Line]()
        for x in recording.lines:
            own = set(range(x.first, x.stop)).difference(x.noted_casts)
            is_noted = x.is_noted and not self.noted.isdisjoint(own)
            lines.append(replace(x, is_noted=is_noted, noted_casts=self.noted.intersection(x.noted_casts)))
        known = {*self.noted, *compress(recording.saved_slots, self.slotted)}
        known.update(y for x in lines if x.is_noted or x.noted_casts or x.traits.written for y in x.reads)
        known.update(y for x in recording.entries if x.first in self.noted for y in x.inputs)
        moments = [*(x.clock for x in lines), len(recording.entries)]
        let_go = defaultdict[int, list[int]](list)
        overwritten = {y for x in lines if x.traits.written for y in x.reads}
        for slot, release in enumerate(recording.releases):
            if self.fates[slot] == DROP and slot not in overwritten and release < HELD:
                let_go[bisect_right(moments, release) - 1].append(slot)

        def way(x: Line) -> int:
            traits, own = x.traits, range(x.first, x.stop)
            if traits.is_opened or traits.written or traits.draws or traits.is_custom:
                return IN_FULL
            if traits.takes_pointers and (self.directions.paged or not known.isdisjoint(x.reads)):
                return IN_FULL
            is_watched = all(y == x.result or self.fates[y] != DROP for y in own)
            if is_watched and known.isdisjoint(own) and not (own and self.directions.paged):
                return BARE
            return PLAIN if [*own] == [x.result] and not (traits.needs_history or traits.casts) else IN_FULL

        last = Line(None, None, None, ("", "", 0), let_go=let_go[len(lines)])
        return [*(replace(x, way=way(x), let_go=let_go[i]) for i, x in enumerate(lines)), last]

    @cached_property
    def previous_stops(self) -> list[int]:
        """For each stop, the last one before it that a step which follows this program comes to."""
        found = [-1]
        for position, stop in enumerate(self.directions.stops):
            found.append(position if any(self.slotted[x] for x in stop.saved) else found[-1])
        return found

    @cached_property
    def is_predicted(self) -> bool:
        """Nothing in its backward pass is a guess."""
        lowered = self.lowered
        return not lowered.recording.has_other_hooks and not any(x.unknown for x in lowered.backward.points)

    @cached_property
    def fits_as_it_is(self) -> bool:
        return self.is_predicted and not any(stop.instructions for stop in self.directions.stops)

    @property
    def can_be_followed(self) -> bool:
        return self.is_predicted and self.lowered.recording.is_regular

    @property
    def capacity(self) -> int:
        return (self.plan.budget or 0) - self.lowered.recording.resident

    @property
    def peak(self) -> int:
        return (self.plan.peak_ram or 0) - self.lowered.recording.resident

    @property
    def spare(self) -> int:
        """What it leaves to paged state, beyond the window."""
        return self.capacity - self.peak + self.lowered.recording.staying

    @cached_property
    def eager_peak(self) -> int:
        """With nothing dropped, and so with what a branch saves until the model detaches it."""
        lowered, recording = self.lowered, self.lowered.recording
        let_go = {x for x in recording.saved_slots if x >= 0} - self.directions.saved
        return lowered.graph.base_peak - recording.resident + sum(recording.sizes[x] for x in let_go)
