"""When each page will next be used. A training loop repeats itself, so the past says."""

from collections.abc import Hashable, Iterator

_MOST_USES = 2**17
_CONTEXTS = (8, 2, 1)  # how many of the latest uses must match, for the loop to be found again


class Forecast:
    """Time is counted in uses. It follows an earlier stretch of the log for as long as the two agree."""

    def __init__(self) -> None:
        self.now = 0
        self._restart()

    def _restart(self) -> None:
        self._log: list[Hashable] = []
        self._gaps: list[int] = []  # from each use to the next of the same page, once that has come
        self._latest: dict[tuple[Hashable, ...], int] = {}  # where each run of keys last ended
        self._twin: int | None = None  # the earlier use that the latest one repeats

    def note(self, key: Hashable) -> int:
        """Returns the time of the page's next use, or the present where that is not known."""
        if len(self._log) >= _MOST_USES:
            self._restart()
        log, twin, position = self._log, self._twin, len(self._log)
        if not log or log[-1] != key:
            log.append(key)
            self._gaps.append(0)
            self.now += 1
            if (previous := self._latest.get((key,))) is not None:
                self._gaps[previous] = position - previous
            runs = [tuple(log[-length:]) for length in _CONTEXTS]
            if twin is not None and log[twin + 1] == key:
                self._twin = twin + 1
            else:
                self._twin = next((self._latest[x] for x in runs if x in self._latest), None)
            self._latest.update(dict.fromkeys(runs, position))
        return self.now + (0 if self._twin is None else self._gaps[self._twin])

    def coming(self) -> Iterator[tuple[int, Hashable]]:
        """The uses to expect, each with its time."""
        if (twin := self._twin) is not None:
            for position in range(twin + 1, len(self._log)):
                yield self.now + position - twin, self._log[position]
