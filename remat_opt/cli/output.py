"""Printing. Text from a graph is never read as markup or as terminal codes."""

import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO

from remat_opt._support.units import format_cost, printable
from remat_opt.errors import FileError

if TYPE_CHECKING:
    from remat_opt.engine.progress import Progress


def _shown(text: object) -> str:
    """With control characters, and whatever the terminal cannot encode, written as escapes."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def shown_as(value: float | None, form: Callable[[float], str]) -> str:
    return "" if value is None else form(value)


def print_error(message: str) -> None:
    print(f"error: {_shown(message)}", file=sys.stderr)


@contextmanager
def one_line_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {_shown(message)}", file=sys.stderr)
        yield


class _Output:
    """Standard output, whose failures are an error of ours. Rich would end in silence on a closed pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._reporting():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._reporting():
            self._stream.flush()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            os.dup2(
                os.open(os.devnull, os.O_WRONLY), self._stream.fileno()
            )  # or Python would try again at exit
            raise FileError(
                f"Cannot write to standard output: {cause.strerror}. Send it elsewhere."
            ) from None


@contextmanager
def checked_output() -> Iterator[None]:
    if sys.stdout is None:
        raise FileError("Standard output is closed. Send it to a file, or to /dev/null.")
    with redirect_stdout(output := _Output(sys.stdout)):
        try:
            yield
        finally:
            output.flush()


def print_json(data: object) -> None:
    print(json.dumps(data, allow_nan=False))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    for label, value in fields:
        print(f"{label:<14}{_shown(value)}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else _shown(cell) for cell in row))
    width = None if sys.stdout.isatty() else 400  # a pipe gets whole lines
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def _cost_and_bound(progress: "Progress") -> str:
    cost, bound = ("-" if x is None else format_cost(x) for x in progress[:2])
    return f"cost {cost}  bound {bound}"


@contextmanager
def live_progress(describe: Callable[[Any], str] = _cost_and_bound) -> Iterator[Callable[[Any], None] | None]:
    """On a terminal, a spinner and the callback that feeds it."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress as Display
    from rich.progress import SpinnerColumn, TimeElapsedColumn

    # Pyomo redirects the standard streams while some solvers run; a copy still reaches the terminal.
    with os.fdopen(os.dup(sys.stderr.fileno()), "w") as terminal:
        columns = (SpinnerColumn(), TimeElapsedColumn(), "{task.description}")
        with Display(
            *columns, console=Console(file=terminal), transient=True, redirect_stdout=False
        ) as display:
            task = display.add_task("solving")
            yield lambda news: display.update(task, description=f"{describe(news)}  (Ctrl-C keeps the best)")


@contextmanager
def counting_cells() -> Iterator[Callable[[int, int], None]]:
    """On a terminal, a progress bar."""
    from rich.console import Console
    from rich.progress import Progress as Display

    with Display(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("solving", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
