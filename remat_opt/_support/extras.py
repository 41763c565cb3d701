"""Importing the optional dependencies."""

import importlib
from typing import Any

from remat_opt.errors import MissingExtraError


def require_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'This needs {error.name}, which is not installed. In the checkout, run pip install ".[{extra}]".'
        ) from error
