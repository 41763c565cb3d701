"""The command that runs a training script under a budget."""

import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from typer import Argument, Option

from remat_opt._support.units import parse_budget, require_number
from remat_opt.errors import FileError, MissingExtraError, OptionError


@dataclass
class Script(Exception):
    """Raised to leave the command line, whose handling of signals and errors a script must not get."""

    target: str
    arguments: list[str]
    is_module: bool
    options: dict[str, Any]
    reports: bool

    def run(self) -> None:
        """As Python would. PyTorch is the script's to import, after any variables that it sets."""
        blocks = []

        def begin() -> None:
            from remat_opt.torch import budget

            blocks.append(stack.enter_context(budget(**self.options)))

        sys.argv[:] = [self.target, *self.arguments]
        sys.path[0] = os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.target))
        with ExitStack() as stack:
            stack.callback(self._conclude, blocks)
            begin() if "torch" in sys.modules else sys.meta_path.insert(0, _AfterImport("torch", begin))
            # The public runpy would take the script's module away again before its exit handlers run.
            _ours, sys.modules["__main__"] = sys.modules["__main__"], (main := ModuleType("__main__"))
            if self.is_module:
                runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
            else:
                main.__file__ = path = os.path.abspath(self.target)
                exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))

    def _conclude(self, blocks: list[Any]) -> None:
        error = sys.exception()
        if blocks and blocks[0].plan is not None:
            if self.reports:
                from remat_opt.torch import report

                print(report(blocks[0]), file=sys.stderr)
        elif error is None or (isinstance(error, SystemExit) and not error.code):
            print(
                "remat-opt: no training step ran in this process. The budget does not cover processes that a "
                "script starts: launch them with torchrun -m remat_opt run.",
                file=sys.stderr,
            )


class _AfterImport:
    """A finder that only adds an action to the loading of one module."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        others = (x.find_spec(name, path, target) for x in sys.meta_path if x is not self)
        spec: Any = next(filter(None, others), None) if name == self._name else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_act(module: Any) -> None:
                sys.meta_path.remove(self)
                load(module)
                self._action()

            spec.loader.exec_module = load_and_act
        return spec


def run(
    script: Annotated[str, Argument(metavar="SCRIPT")],
    budget: Annotated[str, Option(help="A size such as 8GiB, a share such as 50%, auto, or min.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[ITS ARGUMENTS]...")] = None,
    is_module: Annotated[bool, Option("-m", help="SCRIPT is a module's name, as for python -m.")] = False,
    reserve: Annotated[str, Option(metavar="SIZE", help="Further bytes to keep free.")] = "0",
    split: Annotated[bool | None, Option(help="Run wide layers in chunks. [default: where needed]")] = None,
    compiles: Annotated[bool, Option("--compile", help="Fuse kernels with Inductor.")] = False,
    channels: Annotated[
        int | None, Option(metavar="1|2", min=1, max=2, help="Also page, beside compute.")
    ] = None,
    page_directory: Annotated[Path | None, Option(metavar="FOLDER", help="Where pages go.")] = None,
    page_state: Annotated[
        bool | None, Option(help="Page weights, gradients and optimizer state. [default: where needed]")
    ] = None,
    time_limit: Annotated[float | None, Option(metavar="S", help="For each plan.")] = None,
    report: Annotated[bool, Option("--report", help="At the end, say where memory and time went.")] = False,
) -> None:
    """Run a PyTorch training script, unchanged, within a budget."""
    if budget.strip().lower() not in ("auto", "min"):
        parse_budget(budget)
    require_number("--time-limit", time_limit, least=0)
    if importlib.util.find_spec("torch") is None:
        raise MissingExtraError('This needs PyTorch. Install it with: pip install "remat-opt[torch]"')
    if not is_module and not os.path.isfile(script):
        raise FileError(f"Cannot run {script}: there is no such file. For a module, put -m before its name.")
    if not isinstance(parse_budget(reserve), int):
        raise OptionError(f"--reserve is {reserve!r}. Give a size, such as 1GiB.")
    options = {
        "split": split,
        "compile": compiles,
        "channels": channels,
        "page_directory": page_directory,
        "page_state": page_state,
        "time_limit": time_limit,
    }
    given = {name: value for name, value in options.items() if value is not None}
    raise Script(script, arguments or [], is_module, {"budget": budget, "reserve": reserve, **given}, report)
