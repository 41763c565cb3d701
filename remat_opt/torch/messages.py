"""What the user is told while training: on the terminal, in the log, and by warnings."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from remat_opt.errors import BudgetWarning

logger = logging.getLogger("remat_opt.torch")


def warn(message: str) -> None:
    warnings.warn(message, BudgetWarning, stacklevel=2)


@contextmanager
def showing(text: str) -> Iterator[None]:
    """A spinner with the time so far, where standard error is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("remat-opt: {task.description}", markup=False), TimeElapsedColumn()
    streams: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=Console(stderr=True), transient=True, **streams) as progress:
        progress.add_task(text, total=None)
        yield
