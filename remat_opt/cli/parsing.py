"""From flags to the library's objects."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from remat_opt._support.units import parse_budget
from remat_opt.core.storage import Storage
from remat_opt.errors import OptionError, unknown


def size_from(flag: str, text: str | None) -> int | None:
    size = None if text is None else parse_budget(text)
    if not (size is None or isinstance(size, int)):
        raise OptionError(f"{flag} is {text}. Give a size, such as 2GiB.")
    return size


def storage_from(name: str | None, capacity: str | None, seconds_per_cost: float | None) -> Storage | None:
    if name is None:
        if capacity is not None or seconds_per_cost is not None:
            raise OptionError("--storage-capacity and --seconds-per-cost describe a storage. Add --storage.")
        return None
    room = size_from("--storage-capacity", capacity)
    return Storage.preset(name, capacity=room, seconds_per_cost=seconds_per_cost)


def constraints_from(paths: list[Path] | None) -> Any:
    if not paths:
        return None
    from remat_opt.constraints import read_constraints

    return [constraint for path in paths for constraint in read_constraints(path)]


def method_from(name: str | None, assignments: list[str] | None, offloads: object) -> Any:
    """A method's name, or its instance with the options that `--set` gives."""
    if not assignments:
        return name
    from remat_opt.methods.table import configured

    method = configured(name, offloads)
    fields = {field.name: field.default for field in dataclasses.fields(method)}  # type: ignore[arg-type]
    changes = {}
    for assignment in assignments:
        option, _, text = assignment.partition("=")
        option = option.replace("-", "_")
        if option not in fields:
            raise OptionError(
                unknown("option", option, fields) if fields else f"{method.name!r} has no options."
            )
        try:
            changes[option] = None if text.lower() == "none" else json.loads(text.lower())
        except ValueError:
            changes[option] = text
        if isinstance(fields[option], bool) and not isinstance(changes[option], bool):
            raise OptionError(f"--set {option} is {text!r}. Write {option}=true or {option}=false.")
    return dataclasses.replace(method, **changes)  # type: ignore[type-var]


def split_at_commas(values: list[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",")]


def journal_for(output: Path | None, journal: Path | None) -> Path | None:
    """Check the table's path before any work. It implies a journal beside it."""
    if output is None:
        return journal
    from remat_opt.studies.sweeps.table import require_table_path

    require_table_path(output)
    return journal or output.with_name(f"{output.name}.journal")
