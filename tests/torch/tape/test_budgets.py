"""On the tape, the measured peak is within the budget, or the wrapper says that it is not."""

import io
import logging
import os
import random
import sys
import weakref

import pytest

import remat_opt as ro
from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
from torch import nn

import remat_opt.torch as rt
from remat_opt._support.garbage import pausing_collection
from remat_opt.frontends import planner as frontend
from remat_opt.torch import cache, costs, measuring
from remat_opt.torch.planning import solving as planning
from tests.support.architectures import check_against_eager
from tests.support.torch_checks import (
    ROWS,
    WIDTH,
    Stack,
    batch,
    bytes_for,
    compare,
    is_on_tape,
    step_peak,
    steps,
    train_step,
)
from tests.support.torch_models import MODELS, peak_of, resident_bytes

pytestmark = [
    pytest.mark.usefixtures("seeded_torch"),
    pytest.mark.filterwarnings("error::remat_opt.BudgetWarning"),
]
QUICK = {"gap": 0.02}


@pytest.fixture
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("REMAT_OPT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


DOZEN = ["llama", "gpt2", "bloom", "mixtral", "bert", "t5", "whisper", "wav2vec2", "swin", "resnet"]


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", [*DOZEN, "diffusers autoencoder", "nn.Transformer", "packed GRU"])
def test_architectures(name):
    if "diffusers" in name:
        need_module("diffusers")
    peaks, plan = check_against_eager(name)
    assert max(peaks) <= 1
    assert plan.lower_bound <= plan.cost


@pytest.mark.parametrize("budget", ["100%", "60%", "35%", "min"])
def test_the_first_step_and_later_ones(budget, cold):
    wrapped, x = rt.wrap(Stack(depth=12), budget, time_limit=2), batch()
    peaks = [step_peak(wrapped, x) for _ in range(3)]
    assert max(peaks) <= wrapped.plan.budget
    assert peaks[-1] >= 0.97 * wrapped.plan.peak_ram
    assert is_on_tape(wrapped)
    assert ro.simulate(wrapped.graph, wrapped.plan).peak_ram == wrapped.plan.peak_ram


def test_min_is_the_least_that_the_graph_allows():
    wrapped = rt.wrap(Stack(depth=4), "min", batch())
    assert wrapped.plan.peak_ram <= 1.01 * ro.min_memory(wrapped.graph, time_limit=5).peak_ram


@pytest.mark.parametrize("budget", ["100%", "1GiB"])
def test_a_step_that_fits_takes_eagers_memory(budget):
    model, arguments = MODELS["unet"]()
    wrapped = rt.wrap(model, budget)
    peaks = [
        peak_of(lambda m=m: (m.zero_grad(), m(**arguments)["loss"].backward()))
        for m in (wrapped, wrapped, model)
    ]
    assert peaks[1] <= 1.001 * peaks[2]


@pytest.mark.parametrize("first_depth", [1, 3, 12])
def test_a_new_path(first_depth):
    """The first depth fits as it is, the second needs a plan, and the third is the longest."""
    model, x = Stack(depth=12), batch()
    wrapped = rt.wrap(model, bytes_for(0.3, model, x), **QUICK)
    for depth in (first_depth, first_depth, 12, 12, 7, 2, 12, 9):
        model.depth = depth
        assert step_peak(wrapped, x) <= wrapped.plan.budget


def test_a_path_that_ends_early_keeps_the_budget_whatever_the_plan(cold, monkeypatch):
    """The loss saves the tensor that the next layer would have, so the step departs only afterwards."""
    measure = measuring.Meter.measure

    def at_random(meter, name, *arguments):
        seconds = 1e-3 * random.Random(f"{seed}{name}").lognormvariate(0, 1.5)
        return measure(meter, name, *arguments)._replace(seconds=seconds)

    monkeypatch.setattr(measuring.Meter, "measure", at_random)
    for seed in (7, 15, 23):
        costs._table.cache_clear()
        monkeypatch.setenv("REMAT_OPT_CACHE", f"{os.environ['REMAT_OPT_CACHE']}/{seed}")
        model, x = Stack(depth=12), batch()
        wrapped = rt.wrap(model, bytes_for(0.3, model, x), **QUICK)
        for model.depth in (12, 12, 12, 7):
            assert step_peak(wrapped, x) <= wrapped.plan.budget


def test_layer_drop():
    class Dropping(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = nn.functional.gelu(layer(x)) if torch.rand([]) > 0.3 else x
            return x.square().mean()

    for budget in ("50%", bytes_for(0.35, Stack(depth=16), batch())):
        wrapped = rt.wrap(Dropping(depth=16), budget, **QUICK)
        assert all(step_peak(wrapped, batch()) <= wrapped.plan.budget for _ in range(10))
        compare(Dropping(depth=16), budget, steps(6), **QUICK)


def test_a_hook_that_starts_to_hoard():
    model, x, hoard = Stack(depth=12), batch(), []
    budget = bytes_for(0.6, model, x)
    wrapped = rt.wrap(model, budget, **QUICK)
    steps(2)(wrapped)
    for layer in model.layers[:6]:
        layer.register_forward_hook(lambda module, args, y: hoard.append(y))
    for _ in range(3):
        assert step_peak(wrapped, x) <= budget
        hoard.clear()


@pytest.mark.parametrize("share", [None, "50%"])
def test_changing_sizes_need_few_plans(share, cold, caplog):
    model = Stack(depth=12)
    wrapped = rt.wrap(model, share or bytes_for(0.4, model, batch(2 * ROWS)), **QUICK)
    with caplog.at_level(logging.INFO, "remat_opt.torch"):
        for rows in torch.randint(ROWS // 2, 2 * ROWS, (40,)).tolist():
            assert step_peak(wrapped, batch(rows)) <= wrapped.plan.budget
    assert 2 <= len(caplog.records) <= 16
    assert all("Stack: a peak of" in record.message for record in caplog.records)


@pytest.mark.parametrize("warm_steps", [0, 2])
@pytest.mark.parametrize("share", [0.5, 1.3])
def test_two_forwards_share_one_budget(warm_steps, share):
    model, x = Stack(depth=12), batch()
    budget = bytes_for(share, model, x)
    wrapped = rt.wrap(model, budget, **QUICK)
    steps(warm_steps)(wrapped)
    for _ in range(3):
        assert step_peak(wrapped, x, lambda model, x: (model(x) + model(x)).backward()) <= budget


@pytest.mark.parametrize("warm_steps", [0, 2])
def test_a_retained_graph(warm_steps):
    def run(model, x):
        loss = model(x)
        loss.backward(retain_graph=True)
        model.zero_grad()
        loss.backward()

    model, x = Stack(depth=12), batch()
    wrapped = rt.wrap(model, bytes_for(0.4, model, x), **QUICK)
    steps(warm_steps)(wrapped)
    assert step_peak(wrapped, x, run) <= wrapped.plan.budget


def test_a_small_step_that_cannot_meet_its_share_gets_the_largest():
    wrapped = rt.wrap(Stack(depth=12), "50%", batch(), **QUICK)
    largest = wrapped.plan.budget
    assert step_peak(wrapped, batch(2)) <= wrapped.plan.budget <= largest


def test_gradients_that_are_kept_are_counted():
    model, x = (
        nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(12))),
        torch.randn(256, 128),
    )
    run = lambda model, x: [model(x).sum().backward() for _ in range(3)]  # noqa: E731
    budget = bytes_for(0.6, model, x, run)
    assert step_peak(rt.wrap(model, budget, **QUICK), x, run) <= budget


def test_a_function_covers_its_loss_and_its_models():
    first, second, x = Stack(), nn.Linear(WIDTH, WIDTH), batch()
    both = nn.ModuleList([first, second])

    def loss(x):
        """The docstring stays."""
        return first(second(x)) + first(x) + second(x).sin().cos().exp().sum()

    budget = bytes_for(0.3, both, x, lambda copy, x: loss(x).backward())
    wrapped = rt.wrap(loss, budget, **QUICK)
    for _ in range(3):
        assert step_peak(both, x, lambda _, x: wrapped(x).backward()) <= budget
    assert wrapped.graph.fixed_ram >= resident_bytes(both, {"x": x})
    assert "Stack.layers.3/addmm#2" in wrapped.graph.order
    assert (wrapped.__name__, wrapped.__doc__) == ("loss", "The docstring stays.")


def test_auto_follows_the_free_memory(monkeypatch):
    model, x = Stack(depth=12), batch()
    wrapped, fixed = rt.wrap(model, "auto", **QUICK), resident_bytes(model, {"x": x})
    train_step(wrapped, x)
    assert wrapped.plan.overhead == 0
    for share in (0.6, 0.4):
        free = bytes_for(share, model, x) - fixed
        monkeypatch.setattr(planning, "free_bytes", lambda device, free=free: free)
        assert all(0.7 * free <= step_peak(wrapped, x) - fixed <= free for _ in range(2))


def test_a_budget_that_cannot_be_met_names_the_layer_and_changes_nothing():
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Sequential(nn.Linear(WIDTH, 512), nn.Dropout()))
    x, state = batch(), torch.get_rng_state()
    with pytest.raises(ro.NoPlanError, match=r"(?s) of 1\.[01] .*Raise the budget to about"):
        rt.wrap(model, "1MiB")(x)
    assert (model[0].num_batches_tracked, model[0].running_mean.any()) == (0, False)
    assert torch.equal(state, torch.get_rng_state())


def test_two_forwards_that_cannot_fit_say_so():
    model, x = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))), batch()
    wrapped = rt.wrap(model, rt.wrap(model, "100%", x).plan.peak_ram)
    with pytest.warns(ro.BudgetWarning, match="over its budget"):
        sum([y.sum() for y in [wrapped(x) for _ in range(6)]]).backward()


class Hoarding(Stack):
    """Its list holds every activation, which only a trace can evict."""

    def forward(self, x):
        held = [x]
        for layer in self.layers:
            held.append(layer(held[-1]).tanh())
        return held[-1].sum()


@pytest.mark.parametrize("has_example", [False, True])
def test_a_trace_stands_in_where_only_it_fits(has_example):
    model, x = Hoarding(depth=16), batch()
    budget = bytes_for(0.5, model, x)
    if has_example:
        wrapped = compare(model, budget, steps(), args=x, **QUICK)
    else:
        with pytest.warns(ro.BudgetWarning, match="only a trace"):
            wrapped = compare(model, budget, steps(), **QUICK)
    assert not is_on_tape(wrapped)
    assert step_peak(wrapped, x) <= budget


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda model, x: [model(x), model(x)], "An earlier forward pass"),
        (lambda model, x: model(x).backward(retain_graph=True), "retain_graph"),
        (lambda model, x: [train_step(model, x) for _ in range(2)], "Gradients kept"),
    ],
)
def test_a_traced_step_says_what_it_does_not_cover(run, cause):
    model, x = Stack(depth=2), batch()
    wrapped = rt.wrap(model, ro.min_memory(rt.trace(model, x)).peak_ram, x, reorder=True)
    with pytest.warns(ro.BudgetWarning, match=cause):
        run(wrapped, x)


def test_a_trace_never_takes_over_in_the_middle_of_training():
    model, x = Hoarding(depth=16), batch()
    wrapped = rt.wrap(model, bytes_for(0.5, model, x), **QUICK)
    train_step(wrapped, batch(100))
    with pytest.raises(ro.NoPlanError, match='"min"'):
        train_step(wrapped.eval(), x)


def test_another_process_neither_measures_nor_solves(cold, monkeypatch):
    first = rt.wrap(Stack(), "50%", batch()).plan
    costs._table.cache_clear()
    monkeypatch.setattr(measuring.Meter, "measure", lambda *_: pytest.fail("measured"))
    monkeypatch.setattr(frontend, "solve", lambda graph, budget, **_: pytest.fail("solved"))
    monkeypatch.setattr(
        frontend.Planner, "of", classmethod(lambda cls, budget, *_, **__: cls(budget, None, {}))
    )
    second = rt.wrap(Stack(), "50%", batch()).plan
    assert (second.schedule, second.lower_bound, second.status) == (
        first.schedule,
        first.lower_bound,
        first.status,
    )


@pytest.mark.parametrize("damage", ["", "[[1]]", '{"format": "remat-opt-plan", "version": 1, "steps": []}'])
def test_a_damaged_cache_is_passed_over(cold, damage):
    rt.wrap(Stack(), "50%", batch(), **QUICK)
    costs._table.cache_clear()
    for path in cold.rglob("*.json"):
        path.write_text(damage)
    assert compare(Stack(), "50%", steps(), **QUICK).plan.overhead > 0


def test_a_cached_file_counts_only_unchanged_under_its_name_and_for_this_release(tmp_path, monkeypatch):
    cache.write_cached(path := tmp_path / "costs.json", [4096])
    whole = path.read_bytes()
    assert cache.read_cached(path) == [4096]
    for name, content in [("edited.json", whole), ("costs.json", whole.replace(b"[4096]", b"[1096]"))]:
        (tmp_path / name).write_bytes(content)
        assert cache.read_cached(tmp_path / name) is None
    path.write_bytes(whole)
    monkeypatch.setattr(cache, "source_digest", lambda: "another")
    assert cache.read_cached(path) is None


SCRATCH = {"forward": 0, "backward": 0}  # floats


def doubled(x, way):
    scratch = x.new_ones(SCRATCH[way])
    return 2 * x + 0 * scratch.sum()


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda _, x: doubled(x, "forward"))
    backward = staticmethod(lambda _, x: doubled(x, "backward"))


@torch.library.custom_op("budgets::doubling", mutates_args=())
def doubling(x: torch.Tensor) -> torch.Tensor:
    return doubled(x, "forward")


doubling.register_fake(torch.empty_like)
doubling.register_autograd(lambda _, x: 2 * x)


@pytest.mark.parametrize(
    ("function", "way", "executor"),
    [(Doubling.apply, "forward", "tape"), (Doubling.apply, "backward", "tape")]
    + [(doubling, "forward", executor) for executor in ("tape", "traced")],
)
def test_a_users_operation_is_measured_as_it_is_now(cold, function, way, executor, monkeypatch):
    class Model(nn.Linear):
        def forward(self, x):
            return function(super().forward(x)).square().sum()

    def planned_peak():
        wrapped = rt.wrap(
            Model(8, 8), "1GiB", constraints=[ro.constraints.MaxReruns(9)] * (executor == "traced")
        )
        for _ in range(3):
            wrapped(torch.ones(4, 8)).backward()
        return wrapped.plan.peak_ram

    assert planned_peak() < 2**22
    monkeypatch.setitem(SCRATCH, way, 2**20)
    assert planned_peak() > 2**22


@pytest.mark.parametrize("budget", ["50%", "1GiB"])
@pytest.mark.parametrize("runs_backward", [False, True])
def test_no_tensor_waits_for_the_garbage_collector(budget, runs_backward):
    model, seen = Stack(), []
    for layer in model.layers:
        layer.register_forward_hook(
            lambda _, args, y: seen.extend(weakref.ref(x.untyped_storage()) for x in (*args, y))
        )
    wrapped = rt.wrap(model, budget, **QUICK)
    with pausing_collection():
        for _ in range(3):
            train_step(wrapped, batch()) if runs_backward else wrapped(batch())
            assert not any(storage() is not None for storage in seen)


def test_planning_shows_progress_only_on_a_terminal(cold, monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    rt.wrap(Stack(), "50%", batch(), **QUICK)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    rt.wrap(Stack(), "45%", batch(), **QUICK)
    assert "remat-opt: planning" in sys.stderr.getvalue()


def test_graphs_and_explanations_name_layers():
    model, arguments = MODELS["llama"]()
    wrapped = rt.wrap(model, "60%", kwargs=arguments, **QUICK)
    assert wrapped.graph.node("model.layers.1.mlp.up_proj/mm").extra["layer"] == "model.layers.1.mlp.up_proj"
    assert wrapped.graph.node("model.layers.1.mlp.up_proj/MmBackward0").backward
    assert any(
        x.node.startswith("model.layers.0.") for x in ro.explain(wrapped.graph, wrapped.plan).recomputed
    )
