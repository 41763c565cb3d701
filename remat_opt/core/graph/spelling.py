"""Telling when a name is one of ours in another spelling, or only nearly."""

import difflib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

# Parts that give away what a name is about, wherever they stand in it.
_TELLING = {
    "workspace": "workspace",
    "scratch": "workspace",
    "recomput": "recomputable",
    "produce": "produced_by",
    "backward": "backward",
    "fixed": "fixed_ram",
}
_AFFIXES = re.compile(r"^(is|has|graph|node)|(flag|value|list|ids|s)$")


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """Its letters and digits, without regard to case."""
    return re.sub(r"[\W_]+", "", name.casefold())


def nearest_name(name: str, ours: Collection[str]) -> str | None:
    folded = {fold(known): known for known in ours}
    for part, known in _TELLING.items():
        if part in fold(name) and known in ours:
            return known
    bare = _AFFIXES.sub("", fold(name))
    close = difflib.get_close_matches(fold(name), folded, n=1, cutoff=0.82)
    return folded.get(bare) or (folded[close[0]] if close else None)


def names_in(attributes: Mapping[Any, Any], depth: int = 3) -> Iterator[Any]:
    """With those of the objects nested in it."""
    for name, value in attributes.items():
        yield name
        if depth and isinstance(value, dict):
            yield from names_in(value, depth - 1)


def warn_of_near_names(unused: Iterable[object], ours: Collection[str], whose: str) -> None:
    for name in unused:
        if isinstance(name, str) and (known := nearest_name(name, ours)):
            remedy = (
                "give it a valid value, and do not nest it in another object"
                if name == known
                else "rename it, or map it when reading the file (attributes=, or convert --attribute)"
            )
            warnings.warn(
                f"The {whose} attribute {name!r} is not used. If it stands for {known!r}, {remedy}.",
                stacklevel=2,
            )
