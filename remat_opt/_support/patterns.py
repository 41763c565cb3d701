"""Finding what fits a shell pattern among many texts, without trying each of them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import translate
from functools import cached_property

_WILDCARDS = re.compile(r"\[.*\]|[*?]", re.DOTALL)  # greedy, so what is left over is surely literal
_SCANS = 16  # about what it costs to index the texts


class PatternIndex:
    """Numbers, each under any number of texts."""

    def __init__(self, entries: Iterable[tuple[str, int]]) -> None:
        self._numbers: defaultdict[str, list[int]] = defaultdict(list)
        for text, number in entries:
            self._numbers[text].append(number)
        self._found: dict[str, frozenset[int]] = {}
        self._searches = 0

    def fitting(self, pattern: str) -> frozenset[int]:
        """The numbers under the texts that fit the pattern, or that equal it."""
        if pattern not in self._found:
            texts = [pattern]
            if _WILDCARDS.search(pattern):
                texts += filter(re.compile(translate(pattern)).match, self._candidates(pattern))
            self._found[pattern] = frozenset(x for text in texts for x in self._numbers.get(text, ()))
        return self._found[pattern]

    def _candidates(self, pattern: str) -> Collection[str]:
        """A text that fits holds every trigram of the pattern's literal parts, even the rarest."""
        self._searches += 1
        trigrams = [x for part in _WILDCARDS.split(_with_ends(pattern)) for x in _trigrams(part)]
        if self._searches <= _SCANS or not trigrams:
            return self._numbers
        return min((self._by_trigram.get(trigram, []) for trigram in trigrams), key=len)

    @cached_property
    def _by_trigram(self) -> dict[str, list[str]]:
        texts = defaultdict(list)
        for text in self._numbers:
            for trigram in _trigrams(_with_ends(text)):
                texts[trigram].append(text)
        return texts


def _with_ends(text: str) -> str:
    return f"\0\0{text}\0\0"


def _trigrams(text: str) -> Iterator[str]:
    return (text[start : start + 3] for start in range(len(text) - 2))
