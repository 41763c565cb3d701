"""Reading budgets and numbers from users, and writing quantities for them."""

import math
import re
from fractions import Fraction
from numbers import Integral, Real

from remat_opt.errors import BudgetError, OptionError, unknown

Budget = int | float | str

_BINARY = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_UNITS = {"B": 1, **_BINARY, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
BYTES_IN = {name.lower(): factor for name, factor in _UNITS.items()} | {"": 1, "bytes": 1}
_QUANTITY = re.compile(r"((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)\s*([a-zA-Z]*|%)")
_FORMS = "Give bytes (8000000), a size ('8GiB', '8 GB') or a share ('70%')."


def parse_budget(budget: Budget) -> int | Fraction:
    """Bytes as an `int`, or a share of the activation peak as a `Fraction`."""
    if isinstance(budget, bool) or not isinstance(budget, Real | str):
        raise BudgetError(f"A {type(budget).__name__} is not a budget. {_FORMS}")
    text = str(budget).strip()
    match = _QUANTITY.fullmatch(text) if len(text) < 100 else None
    if match is None:
        cause = "is negative" if text.startswith("-") else "cannot be read"
        raise BudgetError(f"The budget {text[:100]!r} {cause}. {_FORMS}")
    amount, unit = Fraction(match[1]), match[2]
    if unit == "%":
        return amount / 100
    if unit.lower() not in BYTES_IN:
        raise BudgetError(unknown("unit", unit, [*_UNITS, "%"]))
    factor = BYTES_IN[unit.lower()]
    if factor == 1 and amount.denominator != 1:
        raise BudgetError(f"The budget {text!r} is not a whole number of bytes. {_FORMS}")
    return math.floor(amount * factor)


def budget_bytes(budget: Budget, fixed_ram: int, base_peak: int) -> int:
    amount = parse_budget(budget)
    return amount if isinstance(amount, int) else fixed_ram + math.floor(amount * (base_peak - fixed_ram))


def require_number(name: str, value: object, *, least: float, whole: bool = False) -> None:
    """Refuse an option that is not a number of at least `least`. None stands for the default."""
    if value is None:
        return
    if isinstance(value, Integral if whole else Real) and not isinstance(value, bool):
        number: float = value  # type: ignore[assignment]
        if number >= least:
            return
    kind = "a whole number" if whole else "a number"
    raise OptionError(f"{name} must be {kind} of at least {least:g}, not {value!r}.")


def byte_unit(count: float) -> tuple[str, int]:
    """The largest binary unit that keeps a size at or above one, and its bytes."""
    return next(((name, factor) for name, factor in reversed(_BINARY.items()) if count >= factor), ("B", 1))


def format_bytes(count: float) -> str:
    name, factor = byte_unit(count)
    return f"{int(count)} B" if factor == 1 else f"{count / factor:.2f} {name}"


def format_exact_bytes(count: int) -> str:
    """A size to the byte, for messages in which one byte decides."""
    return f"{count:,} B" if count < 1024 else f"{count:,} B ({format_bytes(count)})"


def format_cost(cost: float) -> str:
    return f"{cost:,}" if isinstance(cost, int) else f"{cost:.7g}"


def printable(text: object) -> str:
    """With control characters written as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def padded(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
