"""What `budget` returns."""

from contextlib import ContextDecorator
from typing import Self

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.torch.activity import activity
from remat_opt.torch.entries import seeing_modules
from remat_opt.torch.private.modes import unrecorded
from remat_opt.torch.runner import Runner
from remat_opt.torch.scope import Scope


class BudgetBlock(ContextDecorator):
    """A context in which all training keeps one budget. It can be entered again, and keeps its plans."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._scopes = runner, list[Scope | None]()

    @property
    def plan(self) -> Result | None:
        """The plan of the latest step."""
        return self._runner.plan

    @property
    def graph(self) -> Graph | None:
        """The graph that `plan` is for."""
        return self._runner.graph

    def __enter__(self) -> Self:
        self._scopes.append(scope := None if activity.is_inside else Scope(self._runner, None, opens=False))
        if scope is not None:
            if (outside := self._runner.tape.outside).counts:
                with unrecorded():
                    outside.ledger.count_from_now()
            scope.begin(seeing_modules(is_block=True))
        return self

    def __exit__(self, *_: object) -> None:
        if (scope := self._scopes.pop()) is not None:
            scope.end()
