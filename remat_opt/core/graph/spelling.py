"""Telling when a name is one of ours in another spelling, or only nearly."""

import difflib
import re
import warnings
from collections.abc import Collection, Iterable
from functools import lru_cache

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


def warn_of_near_names(unused: Iterable[object], ours: Collection[str], whose: str) -> None:
    for name in unused:
        if isinstance(name, str) and (known := nearest_name(name, ours)):
            warnings.warn(
                f"The {whose} attribute {name!r} is not used. If it stands for {known!r}, rename it, or "
                "map it when reading the file (attributes=, or convert --attribute).",
                stacklevel=2,
            )
