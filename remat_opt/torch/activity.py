"""What each thread is in the middle of, and running a model's code past the modes that wait outside it."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from remat_opt.torch.private.autograd import not_intercepted
from remat_opt.torch.private.modes import Lingering, linger, take_out


class _Activity(threading.local):
    is_inside = False  # a call that a budget covers already
    scope: Any = None  # where steps now begin by themselves
    checkpoints: Any = None  # of the taped step that is running
    on_module: Any = None  # it makes the calls of modules inside a compiled step
    paused: Sequence[Lingering] = ()


activity = _Activity()


def set_aside() -> list[Lingering]:
    """Take the lingering modes off, but for those that stay on."""
    found = take_out(Lingering)
    if staying := [x for x in found if x.stays_on]:
        linger(staying)
    return [x for x in found if not x.stays_on]


def pause() -> None:
    """Take the lingering modes off until `resume`. After an error, the next call of a model does that."""
    if activity.scope is None or not activity.scope.is_open:
        activity.paused = [*activity.paused, *set_aside()]


def resume() -> None:
    if paused := activity.paused:
        activity.paused = ()
        linger(paused)


def _after_fork() -> None:
    """A data loader's worker must not act on its parent's steps."""
    set_aside()
    activity.scope = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def entering() -> Iterator[None]:
    resume()
    lingering, before, activity.is_inside = set_aside(), activity.is_inside, True
    try:
        with not_intercepted():
            yield
    finally:
        activity.is_inside = before
        linger(lingering)
