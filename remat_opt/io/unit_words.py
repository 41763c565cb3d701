"""The units that a name or a remark states."""

import re
from collections.abc import Mapping

from remat_opt._support.units import BYTES_IN

BYTES = {
    **{word: factor for word, factor in BYTES_IN.items() if word},
    **{f"{prefix}bytes": 1000**power for power, prefix in enumerate(("kilo", "mega", "giga", "tera"), 1)},
    **{f"{prefix}bytes": 1024**power for power, prefix in enumerate(("kibi", "mebi", "gibi", "tebi"), 1)},
    **{f"{prefix}bytes": 1000**power for power, prefix in enumerate("kmgt", 1)},
}
SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1),
    **dict.fromkeys(("ms", "msec", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs", "usec", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nsec", "nanoseconds"), 1e-9),
}
JOULES = {"j": 1, "joules": 1, "mj": 1e-3, "uj": 1e-6, "μj": 1e-6}
# What may follow a size, and is not a known number of bytes.
VAGUE = dict.fromkeys(("k", "m", "g", "bits", "kbit", "mbit", "gbit", "elements", "floats", "words"), 0)
UNIT_IN_NAME = "Sizes are bytes unless their own name says otherwise, as in 'size (MB)'."

# A word ends at a letter's change to a capital, but for the capital of a unit such as KiB or mJ.
_WORD = re.compile(
    r"[KMGT]iB(?![a-z])|(?<![^\W\d_])[kmu][BJ](?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+"
)


def without_unit(text: str, units: Mapping[str, float]) -> tuple[str, float | None]:
    """The words before the last unit in it, and that unit. A single letter is one only at the end."""
    words = _WORD.findall(text)
    for position in reversed(range(len(words))):
        word = words[position].casefold()
        if word in units and (len(word) > 1 or position == len(words) - 1):
            before = words[:position]
            return " ".join(before[:-1] if before[-1:] == ["in"] else before), units[word]
    return text, None


def names_a_larger_unit(text: str) -> bool:
    return (without_unit(text, BYTES)[1] or 1) > 1
