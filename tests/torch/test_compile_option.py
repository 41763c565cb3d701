"""`compile=True` gives eager's results to rounding, within the budget, at every length."""

import copy
import shutil
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import pytest

import remat_opt as ro
from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.nn import functional

import remat_opt.torch as rt
from remat_opt.torch.traced import segments
from remat_opt.torch.traced.inductor import Segment
from tests.support import torch_models
from tests.support.torch_checks import (
    Stack,
    assert_like_eager,
    batch,
    bytes_for,
    gradients,
    is_on_tape,
    step_peak,
    train_step,
)
from tests.support.torch_models import measured_peak, peak_of, resident_bytes, step

pytestmark = [
    pytest.mark.usefixtures("seeded_torch"),
    pytest.mark.filterwarnings("error::remat_opt.BudgetWarning"),
    pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="Inductor needs C++"),
]


@pytest.fixture(autouse=True)
def _quick_compiler():
    """Vector headers take most of the C++ compiler's time, and change nothing that is tested here."""
    with inductor_config.patch({"cpp.simdlen": 0, "cpp.vec_isa_ok": False}):
        yield


@pytest.fixture
def compilations(monkeypatch):
    made = []
    monkeypatch.setattr(segments, "Segment", lambda *args: made.append(1) or Segment(*args))
    return made


assert_close_to_eager = partial(assert_like_eager, rtol=1e-4, atol=1e-5)


def captures():
    """Dynamo's, of blocks and of the pieces that Inductor fuses."""
    return counters["stats"]["unique_graphs"]


def count_of(operator, planned):
    return sum(operator in node.extra.get("op", "") for node in planned.graph.operations)


def test_a_language_model_at_changing_lengths():
    model, whole = torch_models.llama(1, use_cache=True)
    fixed = resident_bytes(model, whole)
    budget = fixed + int(0.8 * (measured_peak(model, whole) - fixed))
    wrapped = rt.wrap(copy.deepcopy(model), budget, compile=True)
    counts = []
    for length in (128, 128, 120, 57, 122):
        part = {name: x[:, :length].contiguous() for name, x in whole.items()}
        assert_close_to_eager(wrapped, model, lambda each, part=part: step(each, part))
        assert measured_peak(wrapped, part) <= budget
        counts.append(captures())
    assert count_of("fused", wrapped)
    assert counts[1] == counts[-1]
    ours, theirs = (each(**whole).past_key_values for each in (wrapped, model))
    torch.testing.assert_close(ours.layers[0].keys, theirs.layers[0].keys)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 512), nn.Linear(16, 512), nn.Linear(512, 16)

    def forward(self, x):
        return (x + self.down(functional.silu(self.gate(x)) * self.up(x))).tanh()


def language(depth):
    return nn.Sequential(nn.Embedding(2000, 16), *(Gated() for _ in range(depth)), nn.Linear(16, 2000))


def language_loss(model, tokens):
    """The second term ends the split while the step is still running."""
    return (
        functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        + model[-1].bias.square().mean()
    )


@pytest.mark.parametrize("way", ["module", "function", "block"])
def test_with_splitting_and_every_way_in(way):
    """The budget is less than one wide tensor of the MLP."""
    plain, tokens = language(2), torch.randint(2000, (8, 512))
    model, room = copy.deepcopy(plain), 4 * 512 * tokens.numel()
    budget = resident_bytes(model, {"tokens": tokens}) + room
    if way == "module":
        planned = rt.wrap(model, budget, compile=True)
        run = lambda x: language_loss(planned, x).backward()  # noqa: E731
    elif way == "function":
        planned = rt.wrap(lambda x: language_loss(model, x), budget, compile=True)
        run = lambda x: planned(x).backward()  # noqa: E731
    else:
        planned = rt.budget(budget, compile=True)
        run = planned(lambda x: language_loss(model, x).backward())
    counts = []
    for part in (tokens, tokens, tokens[:, :401].contiguous()):
        for each in (model, plain):
            each.zero_grad()
        assert peak_of(lambda part=part: run(part)) <= room
        language_loss(plain, part).backward()
        torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-6)
        counts.append(captures())
    assert count_of("remat_opt.split_", planned) >= 2
    assert counts[1] == counts[2]
    with torch.profiler.profile() as profiler:
        run(part)
    assert not {"aten::silu", "aten::_log_softmax"} & {event.name for event in profiler.events()}


def test_a_deeper_model_compiles_nothing_more():
    counts, tokens = [], torch.randint(2000, (4, 16))
    for depth in (2, 7):
        wrapped = rt.wrap(language(depth), "80%", compile=True, split=False, time_limit=0.2)
        wrapped(tokens).sum().backward()
        assert count_of("fused", wrapped) == 2 * depth
        counts.append(captures())
    assert counts[0] == counts[1]


def test_reruns_draw_what_eager_draws():
    model, x = Stack(lambda _, hidden: 2 * functional.dropout(hidden, 0.2), depth=4), batch()
    budget = bytes_for(0.6, model, x)
    wrapped = rt.wrap(copy.deepcopy(model), budget, compile=True)
    for _ in range(3):
        assert_close_to_eager(wrapped, model, lambda each: train_step(each, x))
    assert count_of("fused", wrapped)
    assert wrapped.plan.overhead > 0
    assert step_peak(wrapped, x) <= budget


def test_a_segment_that_takes_too_much_is_halved(monkeypatch):
    def wasteful(program, steps):
        segment, is_long = Segment(program, steps), len(steps) > 8
        kernel = segment.kernel
        segment.kernel = lambda arguments: (torch.empty(2**22 * is_long), kernel(arguments))[1]
        return segment

    monkeypatch.setattr(segments, "Segment", wasteful)
    model, x = Stack(depth=1), batch()
    budget = bytes_for(1.2, model, x)
    wrapped = rt.wrap(copy.deepcopy(model), budget, compile=True, reorder=True)
    assert_close_to_eager(wrapped, model, lambda each: train_step(each, x))
    assert step_peak(wrapped, x) <= budget


class TwoResults(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)

    def forward(self, x):
        hidden = self.norm(self.layer(x)).relu()
        return hidden.sum(), (0 * hidden).sqrt()  # the second has an infinite slope


def test_the_backend_compiles_and_a_result_without_a_gradient_spoils_none(compilations):
    torch.compiler.reset()
    model, counts = TwoResults(), []
    compiled = torch.compile(copy.deepcopy(model), backend=rt.backend("1GiB", compile=True), dynamic=True)
    for rows in (64, 48, 31, 50):
        x = batch(rows)
        assert_close_to_eager(compiled, model, lambda each, x=x: each(x)[0].backward())
        counts.append(len(compilations))
    assert 0 < counts[1] == counts[-1]


def test_code_that_cannot_be_captured_runs_as_it_is():
    model, x = Stack(lambda _, hidden: hidden if hidden.sum() > 0 else -hidden), batch()
    budget = bytes_for(0.6, model, x)
    wrapped = rt.wrap(copy.deepcopy(model), budget, compile=True)
    assert_close_to_eager(wrapped, model, lambda each: train_step(each, x))
    assert is_on_tape(wrapped)
    assert step_peak(wrapped, x) <= budget


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with inductor_config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        wrapped = rt.wrap(Stack(lambda _, hidden: hidden.cosh().erf(), depth=1), "1GiB", compile=True)
        with pytest.raises(ro.OptionError, match=r"C\+\+ compiler.*Leave compile out"):
            wrapped(batch())


def test_a_bad_option():
    with pytest.raises(ro.OptionError, match="compile"):
        rt.wrap(Stack(), "50%", compile="yes")


def compiled_in_place(model):
    model.compile()
    return model


@pytest.mark.parametrize(
    "combine",
    [
        lambda model, budget: (wrapped := rt.wrap(model, budget), torch.compile(wrapped)),
        lambda model, budget: (wrapped := rt.wrap(torch.compile(model), budget), wrapped),
        lambda model, budget: (wrapped := rt.wrap(compiled_in_place(model), budget), wrapped),
        lambda model, budget: (rt.budget(budget), torch.compile(model)),
    ],
    ids=["outside", "inside", "in place", "in a block"],
)
@pytest.mark.filterwarnings("error::remat_opt.errors.BudgetWarning")
def test_torch_compile_compiles_and_keeps_the_budget(combine):
    torch.compiler.reset()
    plain, x = Stack(depth=3), batch()
    model, budget = copy.deepcopy(plain), bytes_for(0.7, plain, x)
    planned, call = combine(model, budget)
    around = planned if isinstance(planned, AbstractContextManager) else nullcontext()

    def run(_, x):
        with around:
            train_step(call, x)

    run(model, x)
    train_step(plain, x)
    torch.testing.assert_close(gradients(model), gradients(plain))
    assert count_of("fused", planned)
    assert step_peak(model, x, run) <= budget
    assert planned.graph.fixed_ram < 1.1 * resident_bytes(model, {"x": x})
    with torch.no_grad():
        torch.testing.assert_close(call(x), plain(x))


def test_a_result_without_a_gradient_spoils_none():
    model, x = TwoResults(), batch()
    assert_close_to_eager(
        rt.wrap(copy.deepcopy(model), "1GiB", compile=True), model, lambda each: each(x)[0].backward()
    )
