"""The wrapper is the model."""

import copy
import inspect
import io
import pickle

import pytest

import remat_opt as ro
from tests.support import RELEASED
from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
from torch import nn

import remat_opt.torch as rt
from remat_opt.constraints import Matching, NeverRecompute
from tests.support.torch_checks import WIDTH, assert_identical, batch, compare, gradients, step_peak
from tests.support.torch_models import MODELS, step

pytestmark = pytest.mark.usefixtures("seeded_torch")


def sequence():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.Linear(WIDTH, 2))


def test_it_looks_like_the_model():
    model, arguments = MODELS["gpt2"]()
    wrapped = rt.wrap(model, "100%", kwargs=arguments, costs="estimate")
    assert isinstance(wrapped, type(model))
    assert isinstance(wrapped, rt.PlannedModule)
    assert (str(type(wrapped)), repr(wrapped)) == (str(type(model)), repr(model))
    for owner in (lambda x: x, type):
        assert inspect.signature(owner(wrapped).forward) == inspect.signature(owner(model).forward)
    assert list(wrapped.state_dict()) == list(model.state_dict())
    assert list(map(id, wrapped.parameters())) == list(map(id, model.parameters()))
    assert (type(wrapped(**arguments)), wrapped.config) == (type(model(**arguments)), model.config)


def test_state_is_shared_and_the_model_stays_unplanned():
    model = sequence()
    wrapped = rt.wrap(model, "100%")
    model.note, wrapped.other = 1, 2
    assert (wrapped.note, model.other, wrapped.eval() is wrapped, model.training) == (1, 2, True, False)
    model(batch()).sum().backward()
    assert (wrapped.plan, type(model)) == (None, nn.Sequential)
    wrapped.forward = lambda x: "replaced"
    assert (wrapped(batch()), model(batch(3)).shape) == ("replaced", (3, 2))
    del wrapped.forward
    wrapped(batch())
    assert wrapped.plan is not None


def test_a_forward_set_on_the_model_is_planned():
    model = sequence()
    wrapped = rt.wrap(model, "100%")
    model.forward = lambda x: model[0](x).sum()
    assert wrapped(batch()).dim() == 0
    assert "0/addmm" in wrapped.graph.order


def test_indexing():
    model = sequence().eval()
    wrapped, x = rt.wrap(model, "100%"), batch()
    assert (len(wrapped), wrapped[1], [*wrapped]) == (4, model[1], [*model])
    for part in (wrapped[:2], copy.deepcopy(wrapped[:2]), pickle.loads(pickle.dumps(wrapped[:2]))):
        assert_identical(part(x), model[:2](x))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, copy.copy])
def test_a_copy_is_planned_too(duplicate):
    model, arguments = MODELS["llama"]()
    wrapped = rt.wrap(model, "70%", gap=0.05)
    step(wrapped, arguments)
    expected = gradients(model)
    twin = duplicate(wrapped)
    twin.zero_grad()
    step(twin, arguments)
    assert (twin.lm_head.weight is model.lm_head.weight) == (duplicate is copy.copy)
    assert twin.plan.overhead > 0
    assert_identical(gradients(twin), expected)


def test_the_models_own_plan_and_graph_come_first():
    class Network(nn.Linear):
        def forward(self, x):
            return super().forward(x @ self.graph) * self.plan

    model = Network(WIDTH, 2)
    model.register_buffer("graph", torch.eye(WIDTH))
    model.plan = 3
    wrapped, x = rt.wrap(model, "100%"), batch()
    assert_identical(wrapped(x), model(x))
    wrapped.plan = 4
    assert model.plan == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, torch.jit.script, lambda m: rt.wrap(m, "1GiB")])
def test_modules_of_generated_classes(convert):
    model, x = sequence().eval(), batch()
    assert_identical(rt.wrap(convert(model), "100%")(x), model(x))


def test_a_lazy_module():
    model = nn.Sequential(nn.LazyLinear(4), nn.Tanh())
    rt.wrap(model, "100%")(batch()).sum().backward()
    assert model[0].weight.grad.shape == (4, WIDTH)


def test_an_example_changes_nothing():
    model, x = nn.Sequential(nn.ReLU(inplace=True), sequence()), batch()
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert rt.wrap(model, "100%", x).plan is not None
    assert_identical((model.state_dict(), x, torch.get_rng_state()), before)
    assert all(gradient is None for gradient in gradients(model))


def test_a_wrapped_part_comes_under_the_outer_budget():
    inner = rt.wrap(sequence(), "1B")
    outer = rt.wrap(nn.Sequential(inner, nn.Tanh()), "100%", batch())
    assert (inner.plan, outer.plan.status) == (None, "optimal")
    assert len(rt.trace(outer, batch(), costs="estimate")) > 4


def test_a_wrapped_method():
    class Network(nn.Linear):
        loss = rt.wrap(lambda self, x: self(x).tanh().sum(), "100%")

    Network(WIDTH, 2).loss(batch()).backward()
    assert "Network/addmm" in Network.loss.graph.order


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rt.wrap(sequence(), "atuo"), ro.BudgetError, "Did you mean 'auto'"),
        (lambda: rt.wrap(sequence(), "50%")._replicate_for_data_parallel(), ro.TraceError, "torchrun"),
        (lambda: rt.wrap(sequence(), "50%", optimiser_states=2), ro.OptionError, "mean 'optimizer_states'"),
        (lambda: rt.wrap(nn.Linear, "50%"), ro.OptionError, "A class cannot be wrapped"),
        (lambda: rt.wrap("gpt2", "50%"), ro.OptionError, "A str cannot be wrapped"),
        (lambda: rt.wrap(torch.sin, "50%", reorder=True)(batch()), ro.OptionError, "need a module"),
        (
            lambda: rt.wrap(sequence().requires_grad_(False), "50%", batch()),
            ro.TraceError,
            "needs a gradient",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_constraint_is_kept_by_the_step_that_runs():
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(32, 32), nn.GELU(), nn.Tanh())))
    x = torch.randn(512, 32)

    def reruns_of(**options):
        loss = rt.wrap(model, "80%", x, costs="estimate", **options)(x).sum()
        with torch.profiler.profile() as profiler:
            loss.backward()
        return {"gelu", "tanh", "addmm"} & {event.name.removeprefix("aten::") for event in profiler.events()}

    assert reruns_of() == {"addmm"}
    assert reruns_of(constraints=[NeverRecompute(Matching(kind="addmm"))]) in (
        {"gelu"},
        {"tanh"},
        {"gelu", "tanh"},
    )


@pytest.mark.parametrize("rows", [1024, 900])
def test_a_plan_that_an_earlier_release_saved_is_followed(rows):
    block = lambda: nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 16))  # noqa: E731
    path, x = RELEASED / "torch-tape-plan.json", torch.randn(rows, 16)
    run = lambda model, x: model(x).sum().backward()  # noqa: E731
    model = nn.Sequential(block(), block(), block())
    wrapped = compare(model, None, lambda each: [run(each, x) for _ in range(3)], plan=path)
    assert wrapped.plan.budget == ro.read_plan(path).budget
    assert step_peak(wrapped, x, run) <= wrapped.plan.budget
    with pytest.raises(ro.PlanError, match="another graph"):
        rt.wrap(model[:2], plan=path)(x)
