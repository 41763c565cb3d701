"""The one recipe of the full models: `checkmate`, its relaxation `rounding`, and its extension `offload`."""

from collections.abc import Sequence

from remat_opt.formulations import costs
from remat_opt.formulations.staged import channels, paging, rows, stored
from remat_opt.formulations.staged.model import StagedModel


def write_model(
    m: StagedModel, *, sinks_only: bool = False, compute_costs: Sequence[float] | None = None
) -> None:
    """Every constraint, and the objective. `sinks_only` applies to a model with no frontier."""
    if m.frontier:
        rows.advance_frontier(m)
    else:
        rows.require_runs(m, sinks_only=sinks_only)
    rows.require_inputs(m)
    if m.paging:
        paging.carry_over_or_page_in(m)
        paging.track_storage(m)
        costs.limit_storage(m)
    else:
        rows.carry_over(m)
    stored.end_as_at_start(m)
    rows.restrict_frees(m)
    rows.account_for_ram(m)
    rows.fit_budget(m)
    stalls_matter = m.problem.pays_for_stalls or m.problem.has_separate_deadline
    if m.paging and m.problem.rules.channels is not None and stalls_matter:
        channels.write_channels(m)
    costs.limit_slowdown(m)
    costs.minimise_cost(m, compute_costs)
