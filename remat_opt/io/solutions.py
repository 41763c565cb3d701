"""Reading the values of named variables from any solver's solution file."""

import math
import re
from collections.abc import Container

from remat_opt._support.files import PathLike
from remat_opt._support.reading import Unreadable, decode, read_bytes
from remat_opt.errors import PlanError

_XML_VARIABLE = re.compile(r'<variable\s+name="([^"]*)"[^>]*?\svalue="([^"]*)"')  # CPLEX
# After the values, HiGHS lists duals and a basis under the same names.
_END_OF_VALUES = re.compile(r"^# (Dual solution values|Basis)", re.MULTILINE)
_MARKS = {"*", "=", "B", "NL", "NU", "NF", "NS"}  # what GLPK puts between a name and its value
_INDEXED_NAME = re.compile(r"(R|S|Free_E|U|Ssd|Min|Mout|H)\([\d_]+\)")


def read_values(path: PathLike, names: Container[str]) -> dict[str, float]:
    """Every solver's format has a variable's name and then its value, among other things."""
    try:
        text = decode(read_bytes(path))
    except Unreadable as cause:
        raise PlanError(f"{path}: {cause}") from None
    pairs = _XML_VARIABLE.findall(text)
    if not pairs:
        words = [word for word in re.split(r'[\s,;"]+', _END_OF_VALUES.split(text)[0]) if word not in _MARKS]
        pairs = list(zip(words, [*words[1:], ""], strict=True))
    values: dict[str, float] = {}
    for name, value in pairs:
        if name in names:
            number = _number(value)
            if number is None or values.setdefault(name, number) != number:
                fault = f"the value {value!r:.40}" if number is None else "two values"
                raise PlanError(f"{path} gives {name} {fault}. Write one solution, whole.")
        elif _INDEXED_NAME.fullmatch(name):
            raise PlanError(f"{path} names {name}, which this model lacks. Use the model that was exported.")
    if not values:
        raise PlanError(
            f"{path} names no variable of this model. Check that the solver found a solution, and have it "
            "write names, as glpsol does with --output."
        )
    return values


def _number(text: str) -> float | None:
    try:
        return float(text) if math.isfinite(float(text)) else None
    except ValueError:
        return None
