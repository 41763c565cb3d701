"""A split loss keeps its budget in low precision, as labels and lengths change."""

import pytest

from tests.support.checks import need_module

need_module("torch")

import torch
from torch import nn
from torch.nn import functional

import remat_opt.torch as rt
from tests.support.torch_models import measured_peak, resident_bytes, step

pytestmark = [
    pytest.mark.usefixtures("seeded_torch"),
    pytest.mark.filterwarnings("error::remat_opt.errors.BudgetWarning"),
]

CLASSES, WIDTH, ROWS = 4000, 32, 256
GRADIENT = 4 * CLASSES * WIDTH  # of the head, in single precision


@pytest.fixture(autouse=True)
def _cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REMAT_OPT_CACHE", str(tmp_path))


class Language(nn.Module):
    def __init__(self, precision, **options):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.is_mixed, self.options = precision == "autocast", options
        self.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)

    def forward(self, tokens, labels):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.is_mixed):
            logits = self.head(self.embed(tokens).tanh())
            return {"loss": functional.cross_entropy(logits, labels, **self.options).sum()}


def batch(rows=ROWS, counted=ROWS):
    labels = torch.randint(1, CLASSES, (rows,))
    labels[counted:] = 0
    return {"tokens": torch.randint(10, (rows,)), "labels": labels}


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("counted", [0, 1, ROWS])
def test_the_planned_peak_holds_whatever_the_first_batch_ignores(precision, reduction, counted):
    wrapped = rt.wrap(Language(precision, reduction=reduction, ignore_index=0), "min")
    for _ in range(2):
        wrapped.zero_grad()
        step(wrapped, batch(counted=counted))
    assert measured_peak(wrapped, batch()) <= wrapped.plan.peak_ram


@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_a_budget_is_not_refused_on_the_costs_of_another_length(precision):
    model = Language(precision, reduction="none")
    least = rt.wrap(model, "min", kwargs=batch()).plan.peak_ram
    budget = least + GRADIENT // 8
    wrapped = rt.wrap(model, budget)
    for rows in (ROWS, ROWS * 5 // 4):
        wrapped.zero_grad()
        step(wrapped, batch(rows))
    assert measured_peak(wrapped, batch(rows)) <= budget


class Scaled(Language):
    def forward(self, tokens, labels):
        held = [self.head(self.embed(tokens))]
        for _ in range(3):
            held.append(2 * held[-1])
        return {"loss": functional.cross_entropy(held[-1], labels)}


def test_a_first_step_counts_the_wide_values_that_the_model_holds():
    """There is room for a usual loss, but this model holds its logits four times."""
    model, arguments = Scaled("float32"), batch()
    budget = resident_bytes(model, arguments) + int(3.5 * 4 * ROWS * CLASSES)
    wrapped, calls = rt.wrap(model, budget), []
    model.head.register_forward_hook(lambda *_: calls.append(1))
    assert max(measured_peak(wrapped, arguments) for _ in range(2)) <= budget
    assert len(calls) == 2
