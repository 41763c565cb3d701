"""Reading a front's file."""

import math
from itertools import pairwise
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from remat_opt._support.files import PathLike
from remat_opt._support.reading import read_json
from remat_opt.errors import OptionError, PlanError
from remat_opt.io.plans import result_from_dict
from remat_opt.studies.fronts.staircases import FORMAT, VERSION, BoundStep, Front

_Count = Annotated[int, Field(ge=0)]
_Amount = Annotated[int | float, Field(ge=0, lt=1e300)]
_REMEDY = "Make the front again."


class _Step(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)
    budget: _Count
    cost: _Amount | None
    by: str


class _File(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)
    least: _Count
    most: _Count
    wanted_gap: _Amount
    fixed_ram: _Count
    base_peak: _Count
    seconds: _Amount
    solves: _Count
    interrupted: bool
    bounds: list[_Step]
    plans: list[Any]
    without_plan: Any


def read_front(path: PathLike) -> Front:
    """Read a front that was saved. Its figures are as saved; `simulate` judges a plan against a graph."""
    record = read_json(path, PlanError)
    try:
        return _front_from(record)
    except (PlanError, OptionError) as error:
        raise PlanError(f"{path}: {error}") from None


def _front_from(record: Any) -> Front:
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise PlanError(f'Not a front: it lacks "format": "{FORMAT}". Make one with `remat-opt front`.')
    if (version := record.get("version")) != VERSION:
        raise PlanError(
            f"The front has version {version!r}, and this release reads {VERSION}. Upgrade remat-opt."
        )
    try:
        values = dict(_File.model_validate(record))
    except ValidationError as error:
        fault = error.errors()[0]
        raise PlanError(
            f"The front's {'.'.join(map(str, fault['loc']))}: {fault['msg']}. {_REMEDY}"
        ) from None
    values["plans"] = plans = tuple(map(result_from_dict, values["plans"]))
    values["bounds"] = tuple(
        BoundStep(x.budget, math.inf if x.cost is None else x.cost, x.by) for x in values["bounds"]
    )
    if any(None in (x.budget, x.cost, x.peak_ram, x.schedule) or x.peak_ram > x.budget for x in plans):  # type: ignore[operator]
        raise PlanError(f"One of the front's plans has no cost, or is not within a budget. {_REMEDY}")
    steps: list[tuple[Any, Any]] = [*pairwise(plans), *pairwise(values["bounds"])]
    if values["least"] > values["most"] or not all(a.budget < b.budget and a.cost > b.cost for a, b in steps):
        raise PlanError(f"The front's budgets do not rise as its costs fall. {_REMEDY}")
    return Front(_blank=result_from_dict(values.pop("without_plan")), **values)
