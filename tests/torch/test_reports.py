"""What the user is told: the largest batch, the report, and why no plan fits."""

import re

import pytest

import remat_opt as ro
from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
from torch import nn

import remat_opt.torch as rt
from remat_opt._support.units import parse_budget
from tests.support.torch_checks import WIDTH, Stack, assert_identical, batch, step_peak

pytestmark = pytest.mark.usefixtures("seeded_torch")


@pytest.mark.parametrize("shape", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
def test_the_largest_batch_trains_and_one_more_does_not(shape):
    model, budget = Stack(depth=4), 2**20
    optimizer, state = torch.optim.Adam(model.parameters()), torch.get_rng_state()
    largest = rt.max_batch(model, lambda n: shape(batch(64 * n)), budget)
    assert_identical(torch.get_rng_state(), state)
    assert not optimizer.state
    assert step_peak(model, batch(64 * largest)) > 1.5 * budget
    assert step_peak(rt.wrap(model, budget), batch(64 * largest)) <= budget
    with pytest.raises(ro.NoPlanError):
        rt.wrap(lambda x: model(x), budget)(batch(64 * (largest + 1)))


def test_the_limits_of_the_search_for_a_batch():
    assert rt.max_batch(Stack(depth=2), batch, "1GiB", most=5) == 5
    assert rt.max_batch(nn.BatchNorm1d(WIDTH), batch, "1GiB", most=5) == 5  # which refuses one row
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        rt.max_batch(nn.Linear(3, 3), batch, "1GiB")
    with pytest.raises(ro.NoPlanError, match="weights and buffers"):
        rt.max_batch(Stack(), batch, "1KiB")
    with pytest.raises(ro.BudgetError, match="grows with the batch"):
        rt.max_batch(Stack(), batch, "50%")


@pytest.mark.parametrize("options", [{}, {"reorder": True}], ids=["taped", "traced"])
def test_a_report_adds_up(options, tmp_path):
    need_module("matplotlib")
    model, x = Stack(depth=6), batch()
    model.layers.add_module("$cost$", model.layers.pop(5))
    wrapped = rt.wrap(model, "50%", x, gap=0.05, **options)
    report = rt.report(wrapped)
    assert sum(report.memory.values()) == report.peak == wrapped.plan.peak_ram < report.unplanned_peak
    assert sum(report.time.values()) == pytest.approx(wrapped.plan.cost)
    assert sum(layer.recomputing for layer in report.layers.values()) == pytest.approx(
        report.time["recomputing"]
    )
    if not options:
        assert report.memory["inputs"] == x.nbytes
        assert report.memory["weights and buffers"] == 6 * 4 * (WIDTH + 1) * WIDTH
    assert re.search(r"(?s)Memory at the peak.*activations.*recomputing.*layers\.0", str(report))
    assert len(report.plot(tmp_path / "report.png").axes) == 4
    assert (tmp_path / "report.png").stat().st_size


def test_there_is_no_report_without_a_plan():
    with pytest.raises(ro.PlanError, match="Run one"):
        rt.report(rt.wrap(Stack(), "50%"))
    with pytest.raises(ro.OptionError, match="what wrap or budget returned"):
        rt.report(Stack())


@pytest.mark.parametrize("options", [{}, {"reorder": True}], ids=["taped", "traced"])
def test_no_plan_names_a_budget_that_works_and_nothing_internal(options):
    model, x = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 8)), torch.randn(1024, 8)
    with pytest.raises(ro.NoPlanError) as caught:
        rt.wrap(model, "300KiB", **options)(x)
    message = str(caught.value)
    assert not re.search("logits|fixed_ram|<|schedule|Backward|addmm|--", message)
    assert len(message.splitlines()) < 16
    enough = parse_budget(re.search(r"Raise the budget to about ([\d.]+ \w+)", message)[1])
    assert rt.wrap(model, enough, x, **options).plan.peak_ram > 0.9 * enough
