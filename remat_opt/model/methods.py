"""Methods by name."""

from collections.abc import Callable

from remat_opt.errors import OptionError, unknown
from remat_opt.formulations import Adaptive, AdaptiveOffload, Checkmate, Formulation, Offload, Rounding

FORMULATIONS: dict[str, Callable[[], Formulation]] = {
    kind.name: kind for kind in (Adaptive, Checkmate, Rounding, AdaptiveOffload, Offload)
}


def formulation_named(choice: str | Formulation) -> Formulation:
    if isinstance(choice, Formulation):
        return choice
    if not isinstance(choice, str) or choice not in FORMULATIONS:
        raise OptionError(unknown("formulation", choice, FORMULATIONS))
    return FORMULATIONS[choice]()


method_named = formulation_named


def default_method(storage: object) -> str:
    return "adaptive" if storage is None else "adaptive-offload"
