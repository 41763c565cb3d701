"""Users' names as C identifiers and strings, in plain ASCII that no name can break out of."""

import re
from collections.abc import Iterable, Sequence

_LONGEST_STRING = 4095  # bytes that C99 allows in a literal
_LONGEST_IDENTIFIER = 48


def identifiers(names: Sequence[str]) -> list[str]:
    """Distinct endings for identifiers. Where names clash, all but an exact match get their number."""
    cleaned = [
        "_".join(re.findall("[A-Za-z0-9]+", name))[:_LONGEST_IDENTIFIER].rstrip("_") or "unnamed"
        for name in names
    ]
    claims: dict[str, list[int]] = {}
    for number, word in enumerate(cleaned):
        claims.setdefault(word, []).append(number)
    taken, chosen = set(claims), cleaned.copy()
    for word, numbers in claims.items():
        exact = [number for number in numbers if names[number] == word]
        owner = exact if len(exact) == 1 else numbers if len(numbers) == 1 else []
        for number in numbers:
            if number not in owner:
                while chosen[number] in taken:
                    chosen[number] += f"_{number}"
                taken.add(chosen[number])
    return chosen


class Strings:
    """Texts as C strings. One too long for a literal gets an array of its own, in `definitions`."""

    def __init__(self, stem: str) -> None:
        self.definitions, self._stem = "", stem
        self._arrays: dict[bytes, str] = {}

    def literal(self, text: str) -> str:
        data = text.encode("utf-8", "backslashreplace")  # JSON can hold half a surrogate pair
        if len(data) <= _LONGEST_STRING:
            # An octal escape ends after three digits, and `?` is escaped because of trigraphs.
            plain = (chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data)
            return f'"{"".join(plain)}"'
        if data not in self._arrays:
            name = self._arrays[data] = f"{self._stem}_{len(self._arrays)}"
            characters = "".join(f"'\\{x:03o}', " for x in data)
            self.definitions += f"static const char {name}[] = {{{characters}0}};\n"
        return self._arrays[data]


def rows(cells: Iterable[str], width: int = 1) -> str:
    """The body of an array's initialiser, with `width` cells on a line."""
    cells = list(cells)
    return ",\n".join(f"    {', '.join(cells[k : k + width])}" for k in range(0, len(cells), width))
