"""The graphs that Dynamo makes of one step share one budget, and give eager's results."""

import copy
import subprocess
import sys

import pytest

import remat_opt as ro
from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
from torch import nn

import remat_opt.torch as rt
from tests.support.torch_checks import (
    WIDTH,
    assert_identical,
    assert_like_eager,
    batch,
    bytes_for,
    step_peak,
)

pytestmark = pytest.mark.usefixtures("seeded_torch")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def block():
    layers = (nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH))
    return nn.Sequential(*layers, nn.BatchNorm1d(WIDTH), nn.Tanh())


class Broken(nn.Module):
    """Three graphs, with a skip connection from the first to the last."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Sequential(block(), block(), block()) for _ in range(3))

    def forward(self, x):
        first = self.a(x)
        torch._dynamo.graph_break()
        second = self.b(first)
        torch._dynamo.graph_break()
        return self.c(second + first).square().mean()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(block(), block())

    def forward(self, x):
        return x + self.inner(x)


def backed(model, budget):
    backend = rt.backend(budget, time_limit=0.3)
    return torch.compile(copy.deepcopy(model), backend=backend), backend


def assert_close_to_eager(model, compiled, run, steps=3):
    assert_like_eager(compiled, model, lambda m: run(m, batch()), steps=steps, rtol=1e-4, atol=1e-6)


def train(model, x):
    model(x).backward()


@pytest.mark.parametrize("in_bytes", [True, False])
def test_graphs_between_breaks_share_the_budget(in_bytes):
    model, x = Broken(), batch()
    budget = bytes_for(0.4, model, x)
    compiled, backend = backed(model, budget if in_bytes else "40%")
    assert_close_to_eager(model, compiled, train)
    assert len(backend.plans) == 3
    assert step_peak(compiled, x) <= (budget if in_bytes else 1.1 * budget)


def test_the_first_step_keeps_the_budget_too():
    model, x = Broken(), batch()
    budget = bytes_for(0.4, model, x)
    train(backed(model, budget)[0], x)  # the costs are measured here
    torch.compiler.reset()
    assert step_peak(backed(model, budget)[0], x) <= budget


def test_later_steps_rerun_nothing_where_all_fits():
    model = Broken()
    compiled, backend = backed(model, "1GiB")
    assert_close_to_eager(model, compiled, train)
    compiled.zero_grad()
    with torch.profiler.profile() as profiler:
        train(compiled, batch())
    assert sum(event.name == "aten::gelu" for event in profiler.events()) == 9
    assert [plan.overhead for plan in backend.plans] == [0, 0, 0]


def test_blocks_compiled_one_by_one_share_the_budget():
    model, x = nn.Sequential(*(Residual() for _ in range(5))), batch()

    def run(each, x):
        each(x).square().mean().backward()

    budget, compiled = bytes_for(0.45, model, x, run), copy.deepcopy(model)
    backend = rt.backend(budget - 3 * x.nbytes, time_limit=0.3)  # the loss is outside the graphs
    for part in compiled:
        part.compile(backend=backend)
    assert_close_to_eager(model, compiled, run)
    assert step_peak(compiled, x, run) <= budget


def two_passes(model, x):
    (model(x) + model(2 * x)).backward()


def in_the_order_of_the_forwards(model, x):
    first, second = model(x), model(2 * x)
    first.backward()
    second.backward()


def retained(model, x):
    loss = model(x)
    loss.backward(retain_graph=True)
    loss.backward()


def accumulated(model, x):
    model(x).backward()
    model(x).backward()


@pytest.mark.parametrize("run", [two_passes, in_the_order_of_the_forwards, retained, accumulated])
def test_other_shapes_of_a_step(run):
    model, x = Broken(), batch()
    budget = bytes_for(0.6, model, x)
    compiled, _ = backed(model, budget)
    assert_close_to_eager(model, compiled, train, 2)
    assert_close_to_eager(model, compiled, run, 2)
    assert run is retained or step_peak(compiled, x, run) <= budget


def test_a_budget_too_small_for_all_graphs_is_refused():
    model, x = Broken(), batch()
    with pytest.raises(ro.NoPlanError):
        train(backed(model, bytes_for(0.05, model, x))[0], x)


def test_an_input_changed_before_a_rerun_raises():
    class Shifted(Broken):
        def forward(self, x):
            first = self.a(x + 1)
            torch._dynamo.graph_break()
            return self.b(first).sum()

    compiled, x = backed(Shifted(), "1GiB")[0], batch()
    loss = compiled(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_optimizer_states_are_reserved_for_the_parameters_that_dynamo_passes():
    model, x, peaks = block(), batch(), []
    for states in (0, 2):
        torch.compiler.reset()
        backend = rt.backend("1GiB", optimizer_states=states)
        torch.compile(model, backend=backend)(x)
        peaks.append(backend.plans[0].peak_ram)
    assert_identical(peaks[1] - peaks[0], 2 * sum(p.nbytes for p in model.parameters()))


def test_torch_can_be_pickled_when_pyomo_was_imported_first():
    script = "import pyomo.environ, remat_opt.torch, torch, pickle; pickle.dumps(torch.contiguous_format)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
