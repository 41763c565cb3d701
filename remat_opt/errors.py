"""The errors that remat_opt raises. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class RematError(Exception):
    """The base of every error raised for bad input or a solver that cannot be used."""


class GraphError(RematError, ValueError):
    """A graph is malformed, or lacks data that the request needs."""


class BudgetError(RematError, ValueError):
    """A budget cannot be read."""


class PlanError(RematError, ValueError):
    """A plan or schedule is malformed, or belongs to another graph."""


class OptionError(RematError, ValueError):
    """An option is unknown, out of range, or cannot be honoured."""


class FileError(RematError, OSError):
    """A file cannot be read or written."""


class SolverError(RematError, RuntimeError):
    """A solver is missing, is over its licence limit, or failed."""


class TraceError(RematError, RuntimeError):
    """A model cannot be turned into a graph, or was used in a way that its plan does not cover."""


class NoPlanError(RematError, RuntimeError):
    """A model was to be wrapped, and no plan fits its budget."""


class MissingExtraError(RematError, ImportError):
    """An optional dependency is not installed."""


class BudgetWarning(RuntimeWarning):
    """A wrapped step went over its budget, or did something that the budget cannot cover."""


class ProofWarning(RuntimeWarning):
    """A valid plan contradicted a solver's or a formulation's bound, which was therefore withdrawn."""


def unknown(kind: str, given: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one."""
    names = list(known)
    return f"Unknown {kind} {given!r}.{nearest_to(given, names)} Choose from: {', '.join(names)}."


def nearest_to(given: object, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that suggests the nearest name; or nothing."""
    names = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(given).lower(), names, n=1, cutoff=0.5)
    return f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
