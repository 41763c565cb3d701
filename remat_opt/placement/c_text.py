"""Users' names as C identifiers and strings, in plain ASCII that no name can break out of."""

import re
from collections.abc import Sequence

LONGEST_STRING = 4095  # bytes that C99 allows in a literal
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


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")  # JSON can hold half a surrogate pair


def string(data: bytes) -> str:
    """A literal. An octal escape ends after three digits, and `?` is escaped because of trigraphs."""
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in data)
    return f'"{"".join(plain)}"'


def characters(data: bytes) -> str:
    """An initialiser, for a string too long for a literal."""
    return "{" + "".join(f"'\\{byte:03o}', " for byte in data) + "0}"
