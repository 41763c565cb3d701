"""Offsets where some blocks must share one.

A version of a stored tensor lies where the one before it did. And what is resident between steps ends one
step where it starts the next.
"""

from collections.abc import Callable, Sequence

import numpy as np

from remat_opt._support.units import padded
from remat_opt.placement.checking import require_sound
from remat_opt.placement.packing import Effort, pack
from remat_opt.placement.spans import Span, arena_size
from remat_opt.simulator import Replay


def pack_tied(judged: Replay, spans: Sequence[Span], alignment: int, effort: Effort) -> list[int]:
    """Like `pack`, for all the spans of a schedule."""
    if not judged._problem.indexed.stored_count:
        return pack(spans, alignment, effort)
    joined, number_of = _joined_at_updates(judged, spans)
    wraps = _wraps(judged, joined)
    if wraps:
        orders = (
            lambda x: (-x.size, x.start),
            lambda x: (x.start - x.stop, -x.size),
            lambda x: (x.start, -x.size),
        )
        packings = (_first_fit(joined, wraps, alignment, key) for key in orders)
        offsets = min(packings, key=lambda found: arena_size(joined, found))
        require_sound(joined, offsets, alignment)
    else:
        offsets = pack(joined, alignment, effort)
    return [offsets[number] for number in number_of]


def _joined_at_updates(judged: Replay, spans: Sequence[Span]) -> tuple[list[Span], list[int]]:
    """With one span, named for the stored tensor, for each unbroken stay of its versions.

    Also returns which of those each of `spans` has become.
    """
    indexed, joined, number_of = judged._problem.indexed, list[Span](), list[int]()
    latest: dict[int, int] = {}  # by stored tensor
    for span in spans:
        home = int(indexed.home[span.tensor]) if span.kind == "tensor" else -1
        if home in latest and joined[latest[home]].stop == span.start:
            joined[latest[home]] = joined[latest[home]]._replace(stop=span.stop)
        elif home >= 0:
            latest[home] = len(joined)
            joined.append(span._replace(tensor=home))
        else:
            joined.append(span)
        number_of.append(latest.get(home, len(joined) - 1))
    # One that the first step frees needs its room between steps all the same.
    return [span._replace(stop=max(span.stop, 1)) for span in joined], number_of


def _wraps(judged: Replay, spans: Sequence[Span]) -> dict[int, int]:
    """The first and the last stay of each tensor that is resident between steps, but leaves during one."""
    stays: dict[int, list[int]] = {}
    for number, span in enumerate(spans):
        if span.tensor < len(judged._at_start) and judged._at_start[span.tensor]:
            stays.setdefault(span.tensor, []).append(number)
    return {numbers[0]: numbers[-1] for numbers in stays.values() if len(numbers) > 1}


def _first_fit(
    spans: Sequence[Span], wraps: dict[int, int], alignment: int, key: Callable[[Span], tuple[int, int]]
) -> list[int]:
    """Each span in turn takes the lowest offset that is free throughout. The pairs go first."""
    start, stop = (np.array([getattr(span, end) for span in spans]) for end in ("start", "stop"))
    size = np.array([padded(span.size, alignment) for span in spans], np.int64)
    offset = np.full(len(spans), -1, np.int64)
    pairs = sorted(wraps.items(), key=lambda pair: start[pair[1]] - stop[pair[0]])
    others = sorted(set(range(len(spans))) - {*wraps, *wraps.values()}, key=lambda number: key(spans[number]))
    for group in (*map(list, pairs), *([number] for number in others)):
        meets = ((start < stop[group, None]) & (start[group, None] < stop)).any(axis=0)
        placed = np.flatnonzero(meets & (offset >= 0))
        placed = placed[np.argsort(offset[placed])]
        free_from = np.append(0, np.maximum.accumulate(offset[placed] + size[placed]))
        fits = np.append(offset[placed] - free_from[:-1] >= size[group[0]], True)
        offset[group] = free_from[fits.argmax()]
    return offset.tolist()
