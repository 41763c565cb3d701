"""The command line: it parses, calls the library and prints.

Commands import the library when they run, so that `--help` is instant.
"""

import atexit
import gc
import signal
import sys
from collections.abc import Sequence

import typer

from remat_opt import __version__
from remat_opt._support.signals import cleaning_up_on_signals
from remat_opt.cli import benchmarking, comparing, converting, inspecting, placing, planning, running
from remat_opt.cli.output import checked_output, one_line_warnings, print_error
from remat_opt.errors import RematError

BAD_INPUT = 2

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    planning.solve,
    planning.min_memory,
    planning.max_batch,
    comparing.front,
    comparing.sweep,
    benchmarking.bench,
    comparing.plot,
    inspecting.check,
    inspecting.explain,
    placing.place,
    inspecting.methods,
    inspecting.info,
    inspecting.solvers,
    converting.convert,
    converting.trace,
):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(running.run)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"remat-opt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Show the version."),
) -> None:
    """Fit a computation in a RAM budget at the least cost.

    Exit status: 0 a valid plan, 1 no plan or an invalid one, 2 bad input.
    After Ctrl-C or SIGTERM, the best plan so far is saved before the command ends.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None and sys.argv[1:2] != ["run"]:
        # The process is ours: looking for cycles would take a sixth of a small solve
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell ends its loop only if we die of the signal
    try:
        with cleaning_up_on_signals(), one_line_warnings(), checked_output():
            app(arguments, prog_name="remat-opt")
    except RematError as error:
        print_error(str(error))
        sys.exit(BAD_INPUT)
    except running.Script as handed_over:
        script = handed_over
    script.run()
