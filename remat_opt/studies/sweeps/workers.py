"""Running cells on worker processes, past a journal, and entering their results in rows."""

import os
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from remat_opt._support.files import PathLike
from remat_opt._support.units import require_number
from remat_opt.engine.settings import Settings
from remat_opt.errors import OptionError, ProofWarning, unknown
from remat_opt.io.plans import result_from_dict
from remat_opt.studies.sweeps.cell import Cell, Outcome
from remat_opt.studies.sweeps.executors import run_locally, run_on_ray
from remat_opt.studies.sweeps.journal import Journal
from remat_opt.studies.sweeps.table import Row

_EXECUTORS = ("local", "ray")
_UNFINISHED: Outcome = {"error": "Interrupted."}

Report = Callable[[int, int], object]


class Workers:
    def __init__(self, count: int | None, executor: str, ray_address: str | None) -> None:
        if executor not in _EXECUTORS:
            raise OptionError(unknown("executor", executor, _EXECUTORS))
        if ray_address is not None and executor != "ray":
            raise OptionError("ray_address is for Ray. Add executor='ray' (--executor ray).")
        require_number("workers", count, least=1, whole=True)
        self._cores = os.cpu_count() or 1
        self._count, self._executor, self._ray_address = count or self._cores, executor, ray_address

    def limits(self, **given: Any) -> dict[str, Any]:
        """A cell's limits, checked, with one thread unless there are cores to spare."""
        Settings(**given)
        has_room = 2 * self._count <= self._cores and self._executor == "local"
        return {**given, "threads": None if has_room else 1}

    def fill(
        self, rows: list[Row], cells: list[Cell], journal: PathLike | None, progress: Report | None
    ) -> list[Row]:
        """For an `interruptible` caller: at a signal, the cells that are left become errors."""
        filled = []
        outcomes = self._run(cells, Journal(journal), progress or (lambda done, total: None))
        for row, cell, outcome in zip(rows, cells, outcomes, strict=True):
            if "plan" not in outcome:
                filled.append(replace(row, message=outcome["error"]))
                continue
            # A user's own constraint comes back as a name, so it is put back with its code.
            plan = replace(result_from_dict(outcome["plan"]), constraints=cell.options["constraints"])
            if plan.stats.get("contradictions"):  # a worker's warning reaches nobody
                warnings.warn(plan.message, ProofWarning, stacklevel=3)
            filled.append(row._filled(plan))
        return filled

    def _run(self, cells: list[Cell], journal: Journal, report: Report) -> list[Outcome]:
        keys = [cell.key for cell in cells]
        outcomes = dict(journal.finished)
        todo = {key: cell for key, cell in zip(keys, cells, strict=True) if key not in outcomes}
        order, work = list(todo), list(todo.values())
        report(len(cells) - len(work), len(cells))
        if work:
            on_ray = self._executor == "ray"
            running = (
                run_on_ray(work, self._count, self._ray_address) if on_ray else run_locally(work, self._count)
            )
            with closing(running):
                for count, (position, outcome) in enumerate(running, start=1):
                    outcomes[order[position]] = outcome
                    journal.add(order[position], outcome)
                    report(len(cells) - len(work) + count, len(cells))
        return [outcomes.get(key, _UNFINISHED) for key in keys]
