"""Reading the axes of a sweep or a benchmark."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import Field, fields, is_dataclass
from numbers import Real
from typing import Any

from remat_opt.core.graph import Graph
from remat_opt.core.problem import Rules
from remat_opt.errors import OptionError
from remat_opt.methods.table import METHODS, Choice, Configured, method_for
from remat_opt.solvers import Solver


def listed(name: str, given: Any) -> list[Any]:
    many = isinstance(given, Sequence) and not isinstance(given, str)
    items = list(given) if many or hasattr(given, "__array__") or hasattr(given, "__next__") else [given]
    if not items:
        raise OptionError(f"There are no {name}. Give at least one.")
    return items


def solver_names(solvers: Sequence[str]) -> list[Any]:
    names = listed("solvers", solvers)
    for name in names:
        if not isinstance(name, str):
            raise OptionError("A solver object cannot be sent to a worker. Give its name.")
        Solver(name)  # an unknown or missing one is refused before any work
    return names


def travelling(method: Configured) -> Choice:
    """A method with its default options travels as its name."""
    return method.name if METHODS.get(method.name) == method else method


def rules_for(method: Configured, graph: Graph, rules: Rules) -> Rules:
    """A storage gets its unit here, so that a missing one is refused once, and not in each worker."""
    if not method_for(method).takes_storage:
        return rules.without_offloading()
    return rules.settled(graph, pages=method_for(method).pages)


def labels(methods: Sequence[Configured]) -> list[str]:
    """Each one's name, with the options that are not the defaults."""
    return distinct([*map(_label, methods)])


def _label(method: Configured) -> str:
    usual, options = METHODS.get(method.name), list[str]()
    for spec in fields(method) if is_dataclass(method) else list[Field[Any]]():
        value = getattr(method, spec.name)
        if spec.compare and repr(value) != repr(getattr(usual, spec.name, spec.default)):
            options.append(f"{spec.name}={value if isinstance(value, str | Real | None) else '...'}")
    return method.name + f"({', '.join(options)})" * bool(options)


def distinct(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    labels = []
    for name in names:
        seen[name] += 1
        labels.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return labels
