"""The words for units, in a heading or a remark."""

import re
from collections.abc import Iterable

from remat_opt._support.units import BYTES_IN


def _spelled(names: str, *prefixes: tuple[str, float]) -> dict[str, float]:
    return {
        start + name: x for starts, x in prefixes for start in starts.split("|") for name in names.split()
    }


BYTES = {word: factor for word, factor in BYTES_IN.items() if word} | _spelled(
    "byte bytes",
    *((x, 1000**power) for power, x in enumerate(("", "k|kilo", "m|mega", "g|giga", "t|tera"))),
    *((x, 1024**power) for power, x in enumerate(("ki|kibi", "mi|mebi", "gi|gibi", "ti|tebi"), 1)),
)
_SMALL = (("", 1), ("m|milli", 1e-3), ("u|μ|micro", 1e-6), ("n|nano", 1e-9))
SECONDS = _spelled("s sec secs second seconds", *_SMALL)
JOULES = _spelled("j joule joules", *_SMALL)

# Words that scale a size by a factor that is not certain, as in "Mo", "Mbit", "K" and "thousands".
UNKNOWN_SCALE = re.compile(
    r"[kmg](i?o|t)?|(кб|мб|гб)(айт)?|([kmg]i?|kilo|mega|giga)(bits?|octets?|o)|"  # noqa: RUF001
    r"kilos?|megas?|gigas?|bits|thousands?|millions?|elements|numel|floats|words|x?10{3,}|x?1024|1e\d+"
)
# Where a small letter meets a capital, except inside a unit such as kB or KiB.
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?<![KMGT]i)(?<!\b[kmun])(?=[A-Z])")


def words_in(text: str) -> list[str]:
    return re.findall(r"\w+", _CAMEL_HUMP.sub(" ", text.replace("_", " ")).casefold())


def unused_unit(words: Iterable[str], seconds: float | None, size: float | None = None) -> bool:
    """Whether one is a unit other than bytes, seconds, and those that the costs and sizes are read in."""
    return any(BYTES.get(x, 1) not in (1, size) or SECONDS.get(x, 1) not in (1, seconds) for x in words)
