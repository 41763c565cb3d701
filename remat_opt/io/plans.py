"""Reading a plan file."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from remat_opt._support.files import PathLike
from remat_opt._support.reading import read_json
from remat_opt.constraints.records import from_records
from remat_opt.core.bound import ScheduleClass
from remat_opt.core.problem import Rules, make_rules
from remat_opt.core.result import FORMAT, VERSION, Result, Status
from remat_opt.core.schedule import Schedule
from remat_opt.core.storage import Storage
from remat_opt.core.timing import Timing
from remat_opt.errors import OptionError, PlanError

_Bytes = Annotated[int, Field(ge=0)]
_Amount = Annotated[int | float, Field(ge=0, lt=1e300)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Covers(_Strict):
    order: str
    paging: bool
    reruns: bool
    constrained: bool


class _Timing(_Strict):
    compute: _Amount
    reruns: _Amount
    stalls: _Amount


class _Plan(_Strict):
    """The fields of a file. One that is absent or null takes the default of `Result`."""

    status: Status = "feasible"
    budget: _Bytes | None = None
    peak_ram: _Bytes | None = None
    cost: _Amount | None = None
    lower_bound: _Amount | None = None
    base_cost: _Amount | None = None
    compute_cost: _Amount | None = None
    paging_cost: _Amount | None = None
    timing: _Timing | None = None
    one_channel_time: _Amount | None = None
    resident: list[int | str] | None = None
    bytes_read: _Bytes | None = None
    bytes_written: _Bytes | None = None
    seconds: _Amount | None = None
    bound_class: str | None = None
    covers: _Covers | None = None
    objective: str | None = None
    reorder: bool | None = None
    max_slowdown: _Amount | None = None
    storage: dict[str, Any] | None = None
    unit_assumed: bool | None = None
    overlap: bool | None = None
    channels: int | None = None
    constraints: list[Any] | None = None
    message: str | None = None
    method: str | None = None
    solver: str | None = None
    found_by: str | None = None
    bound_by: str | None = None
    interrupted: bool | None = None
    graph_name: str | None = None
    fingerprint: str | None = None
    stats: dict[str, Any] | None = None


def read_plan(path: PathLike) -> Result:
    """Read a plan file. Its figures are as saved; `simulate` judges them against a graph."""
    record = read_json(path, PlanError)
    try:
        return result_from_dict(record)
    except (PlanError, OptionError) as error:
        raise PlanError(f"{path}: {error}") from None


def result_from_dict(record: Any) -> Result:
    _require_known_format(record)
    try:
        values = {name: value for name, value in _Plan.model_validate(record) if value is not None}
    except ValidationError as error:
        fault = error.errors()[0]
        raise PlanError(
            f"The plan's {fault['loc'][0]} is {record[fault['loc'][0]]!r:.200}. {fault['msg']}."
        ) from None
    order = values.pop("bound_class", None)
    if "covers" in values:
        values["covers"] = ScheduleClass(**dict(values["covers"]))
    else:
        values["_order_alone"] = order
    if "timing" in values:
        values["timing"] = Timing(**dict(values["timing"]))
    values["resident"] = tuple(values.get("resident", ()))
    values["constraints"] = from_records(values.get("constraints", []))
    values["_unit_assumed"] = values.pop("unit_assumed", False)
    if "storage" in values:
        try:
            values["storage"] = Storage(**values["storage"])
        except TypeError as error:
            raise PlanError(f"The plan's storage cannot be read ({error}). Solve again.") from None
    values.setdefault("overlap", False)
    rules = make_rules(**{spec.name: values.pop(spec.name) for spec in fields(Rules) if spec.name in values})
    steps, has_plan = record.get("steps"), values["status"] in ("optimal", "feasible")
    if not isinstance(steps, list) and (has_plan or steps is not None):
        raise PlanError('The plan has no list of "steps". Solve again.')
    schedule = Schedule(steps or ()) if has_plan or steps else None
    return Result(budget=values.pop("budget", None), schedule=schedule, **vars(rules), **values)


def _require_known_format(record: Any) -> None:
    if isinstance(record, dict) and record.get("format") == "remat-opt-front":
        raise PlanError(
            "It is a front, not one plan. Take one with read_front(path).at(budget), and save that."
        )
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise PlanError(f'Not a plan file: it lacks "format": "{FORMAT}". Make one with `remat-opt solve`.')
    version = record.get("version")
    if type(version) is not int or version < 1:
        raise PlanError(f"The plan's version is {version!r}. It should be from 1 to {VERSION}.")
    if version > VERSION:
        raise PlanError(
            f"The plan has version {version}, and this release reads up to {VERSION}. Upgrade remat-opt."
        )
