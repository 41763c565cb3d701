"""Checking, at each step, that the Python state which a trace read is as it was."""

from itertools import chain
from operator import is_
from typing import Any

from remat_opt.torch.traced.places import MISSING, Collection, Fields, Namespace, Reading, same
from remat_opt.torch.traced.reach import Reach


class Guards:
    """The state is flattened into one list, so that the usual check is a pass over identities."""

    def __init__(self, reach: Reach) -> None:
        places = [place for place in reach.places if place.guarded]
        spaces = [place for place in places if isinstance(place, Namespace)]
        self._entries = [(space, key) for space in spaces for key in _guarded_keys(space, reach.assigned)]
        # Where nothing reported the reads, an attribute that was absent may have been looked for.
        growing = {*reach.by_mention, *(space for space in spaces if space.whole)}
        self._growing = [
            (x, set(x.live)) for x in growing if not x.foreign and not isinstance(x.live, Fields)
        ]
        self._mentioned = reach.mentioned
        self._lookups = [(space.live.get, key) for space, key in self._entries]
        self._collections = [place for place in places if isinstance(place, Collection)]
        self._views = [view for place in self._collections for view in place.views]
        self._instances = [instance for instance, _ in reach.instances.values()]
        self._readings = [(place, place.copy()) for place in places if isinstance(place, Reading)]
        self._lengths, self._values = list(map(len, self._views)), self._read()
        for space in spaces:  # the copies hold tensors that the user may since have let go
            space.before = {}

    def _read(self) -> list[Any]:
        return [
            *[lookup(key, MISSING) for lookup, key in self._lookups],
            *map(type, self._instances),
            *chain.from_iterable(self._views),
        ]

    def broken(self) -> str | None:
        """The name of something that has changed."""
        if list(map(len, self._views)) != self._lengths:
            return self._changed_collection()
        for space, keys in self._growing:
            if len(space.live) != len(keys):
                for key in space.live.keys() - keys:
                    if space.whole or key in self._mentioned:
                        return space.path(key)
        values = self._read()
        if not all(map(is_, values, self._values)):
            for position, (now, then) in enumerate(zip(values, self._values, strict=True)):
                if not same(now, then):
                    return self._name_at(position)
        return next(
            (place.name for place, then in self._readings if not place.equal(then, place.copy())), None
        )

    def _name_at(self, position: int) -> str:
        if position < len(self._entries):
            space, key = self._entries[position]
            return space.path(key)
        is_class = position < len(self._entries) + len(self._instances)
        return "an object's class" if is_class else self._changed_collection()

    def _changed_collection(self) -> str:
        return next((name for place in self._collections if (name := place.change())), "a collection")


def _guarded_keys(space: Namespace, assigned: set[str]) -> set[str]:
    """An assignment that changed nothing in the trace would change something once the attribute differs."""
    written = set() if space.foreign or space.shared else assigned.intersection(space.live)
    return (space.read | written) - space.ignored
