"""The parts of the full models, which have a stage for each operation. A variant is built from them."""

from remat_opt.formulations.costs import limit_slowdown, limit_storage, minimise_cost
from remat_opt.formulations.staged.model import StagedModel
from remat_opt.formulations.staged.paging import carry_over_or_page_in, track_storage
from remat_opt.formulations.staged.recipe import write_model
from remat_opt.formulations.staged.rows import (
    account_for_ram,
    advance_frontier,
    carry_over,
    fit_budget,
    require_inputs,
    require_runs,
    restrict_frees,
)

__all__ = [
    "StagedModel",
    "account_for_ram",
    "advance_frontier",
    "carry_over",
    "carry_over_or_page_in",
    "fit_budget",
    "limit_slowdown",
    "limit_storage",
    "minimise_cost",
    "require_inputs",
    "require_runs",
    "restrict_frees",
    "track_storage",
    "write_model",
]
