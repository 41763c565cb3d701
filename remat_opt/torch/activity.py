"""What each thread is in the middle of, and running a model's code past the modes that wait outside it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from remat_opt.torch.private.autograd import not_intercepted
from remat_opt.torch.private.modes import Lingering, linger, take_out


class _Activity(threading.local):
    is_inside = False  # a call that a budget covers already
    scope: Any = None  # where steps now begin by themselves
    checkpoints: Any = None  # of the taped step that is running


activity = _Activity()


@contextmanager
def entering() -> Iterator[None]:
    lingering, before, activity.is_inside = take_out(Lingering), activity.is_inside, True
    try:
        with not_intercepted():
            yield
    finally:
        activity.is_inside = before
        linger(lingering)
