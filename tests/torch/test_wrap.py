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
from tests.support.torch_checks import assert_identical, files_in
from tests.support.torch_models import MODELS, measured_peak, step

QUICK = {"time_limit": 2, "gap": 0.01}


pytestmark = pytest.mark.usefixtures("seeded_torch")


def train(model, batch, steps=5, autocast=False):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    history = []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**batch)["loss"]
        loss.backward()
        gradients = {name: p.grad for name, p in model.named_parameters()}
        history.append(copy.deepcopy((loss.detach(), gradients, dict(model.named_buffers()))))
        optimizer.step()
    return history, torch.rand(1)


def reruns(wrapped):
    computed = [step.node for step in wrapped.plan.schedule if step.action == "compute"]
    return {wrapped.graph.node(node).extra["op"] for node in computed if computed.count(node) > 1}


@pytest.mark.parametrize("name", MODELS)
def test_trains_like_eager_within_the_budget(name):
    eager, batch = MODELS[name]()
    pristine = copy.deepcopy(eager)
    for budget in ("90%", "75%", "60%"):
        wrapped = rt.wrap(copy.deepcopy(pristine), budget, kwargs=batch, **QUICK)
        peak = measured_peak(wrapped, batch)
        assert 0.97 * wrapped.plan.peak_ram <= peak <= wrapped.plan.budget
    assert reruns(wrapped)
    wrapped.load_state_dict(pristine.state_dict())
    assert_identical(train(wrapped, batch), train(eager, batch))


class Noisy(nn.Module):
    def __init__(self, depth=5):
        super().__init__()
        blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.3)) for _ in range(depth)]
        self.layers = nn.Sequential(*(layer for block in blocks for layer in block))

    def forward(self, x):
        hidden = self.layers(x)
        return {"loss": hidden.float().square().mean(), "hidden": hidden}


@pytest.fixture
def noisy():
    model = Noisy()
    return model, copy.deepcopy(model), {"x": torch.randn(512, 32)}


@pytest.mark.parametrize("options", [{"budget": "min"}, {"budget": "99%", "method": "chen-sqrt-linear"}])
def test_rerun_dropout_and_batch_norm(noisy, options):
    model, eager, batch = noisy
    wrapped = rt.wrap(model, kwargs=batch, **options, **QUICK)
    assert any("batch_norm" in op for op in reruns(wrapped))
    assert "method" in options or any("bernoulli" in op for op in reruns(wrapped))
    assert_identical(train(wrapped, batch), train(eager, batch))


def test_frozen_weights_autocast_and_reordering(noisy):
    model, eager, batch = noisy
    for each in (model, eager):
        each.layers[4].requires_grad_(False)
    wrapped = rt.wrap(model, "80%", kwargs=batch, reorder=True, time_limit=0.5)
    assert_identical(train(wrapped, batch, autocast=True), train(eager, batch, autocast=True))


def test_paging_runs_and_cleans_up(noisy, tmp_path):
    model, eager, batch = noisy
    method = ro.formulations.AdaptiveOffload(recompute=False)
    wrapped = rt.wrap(
        model, "30%", kwargs=batch, method=method, storage="nvme", page_directory=tmp_path, **QUICK
    )
    assert_identical(train(wrapped, batch), train(eager, batch))
    assert measured_peak(wrapped, batch) <= wrapped.plan.budget
    loss = wrapped(**batch)["loss"]
    assert files_in(tmp_path)
    loss.backward()
    assert not files_in(tmp_path)


def test_whatever_changes_the_graph_replans(noisy):
    model, eager, batch = noisy
    wrapped = rt.wrap(model, "80%", kwargs=batch, costs="estimate", **QUICK)
    changes = [
        lambda m, x: x[:300],
        lambda m, x: m.eval() and x,
        lambda m, x: m.train().double() and x.double(),
        lambda m, x: setattr(m.layers[3], "p", 0.0) or x.double(),
    ]
    for change in changes:
        before = wrapped.plan
        assert_identical(*(train(m, {"x": change(m, batch["x"])}, steps=2) for m in (wrapped, eager)))
        assert wrapped.plan is not before
    before = wrapped.plan
    with torch.no_grad():
        assert wrapped(batch["x"][:5].double())["hidden"].shape == (5, 32)
    assert wrapped.plan is before


def test_a_saved_plan_runs_and_a_foreign_one_is_refused(noisy, tmp_path):
    model, eager, batch = noisy
    rt.wrap(model, "70%", kwargs=batch, **QUICK).plan.save(tmp_path / "plan.json")
    assert_identical(
        train(rt.wrap(model, kwargs=batch, plan=tmp_path / "plan.json"), batch), train(eager, batch)
    )
    with pytest.raises(ro.PlanError, match="another graph"):
        rt.wrap(Noisy(4), kwargs=batch, plan=tmp_path / "plan.json")


def test_reserved_room(noisy):
    model, _, batch = noisy
    plain = rt.trace(model, kwargs=batch, costs="estimate")
    roomy = rt.trace(
        model, kwargs=batch, costs="estimate", optimizer_states=2, accumulate_gradients=True, reserve="1kB"
    )
    assert roomy.fixed_ram - plain.fixed_ram == 3 * 4 * sum(p.numel() for p in model.parameters()) + 1000


def test_gradients_from_other_results(noisy):
    model, eager, batch = noisy
    with pytest.raises(ro.TraceError, match="loss_only=False"):
        rt.wrap(copy.deepcopy(model), "100%", reorder=True)(**batch)["hidden"].sum().backward()
    gradients = []
    for each in (rt.wrap(model, "70%", loss_only=False, **QUICK), eager):
        torch.manual_seed(2)
        x = batch["x"].clone().requires_grad_()
        total = each(x)["hidden"].sum()
        total.backward(retain_graph=True)
        total.backward()
        gradients.append([x.grad, *(p.grad for p in each.parameters())])
    assert_identical(*gradients)


def test_a_weight_changed_before_backward_is_noticed(noisy):
    model, _, batch = noisy
    loss = rt.wrap(model, "100%")(**batch)["loss"]
    with torch.no_grad():
        model.layers[4].weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


class Doing(nn.Linear):
    def __init__(self, action):
        super().__init__(4, 4)
        self.action = action

    def forward(self, x):
        return self.action(self, super().forward(x))


def test_a_tensor_held_as_a_plain_attribute_is_state():
    model = Doing(lambda m, y: y + m.total.add_(1))
    model.total, x = torch.zeros(4), torch.randn(2, 4)
    eager, wrapped = copy.deepcopy(model), rt.wrap(model, "100%", x)
    assert_identical([wrapped(x), wrapped(x), model.total], [eager(x), eager(x), eager.total])


def test_dropout_of_a_transposed_tensor():
    model, x = Doing(lambda m, y: nn.functional.dropout(y.t())), torch.randn(8, 4)
    results = []
    for each in (rt.wrap(model, "100%", x), model):
        torch.manual_seed(0)
        results.append(each(x))
    assert_identical(*results)


class Viewing(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.view, self.scale = view, nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return (self.view(x) * self.scale).real.square().sum()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t()[1:].split(2)[1].unsqueeze(0).expand(3, -1, -1),
        lambda x: x.view(torch.int32)[1],
        lambda x: torch.view_as_complex(x.view(-1, 2)).conj().imag,
    ],
)
def test_views_are_right_at_every_step_and_offset(view):
    model, batches = Viewing(view), torch.randn(2, 2, 4)
    wrapped = rt.wrap(model, "100%", batches[0])
    for x in batches[0], batches[0], batches[1], batches[1], batches[0]:
        ours, theirs = wrapped(x), model(x)
        assert_identical(ours, theirs)
        assert_identical(torch.autograd.grad(ours, model.scale), torch.autograd.grad(theirs, model.scale))


def test_a_budget_that_cannot_be_met(noisy):
    with pytest.raises(ro.NoPlanError, match="Raise the budget"):
        rt.wrap(noisy[0], "1%", kwargs=noisy[2])


def test_a_built_in_recurrent_layer():
    model, x = nn.LSTM(8, 16, num_layers=2), torch.randn(6, 64, 8)
    eager = copy.deepcopy(model)
    for each in (rt.wrap(model, "80%", x, **QUICK), eager):
        each(x)[0].square().sum().backward()
    torch.testing.assert_close(
        [p.grad for p in model.parameters()], [p.grad for p in eager.parameters()], rtol=1e-4, atol=1e-4
    )


def test_the_compile_backend(noisy):
    model, eager, batch = noisy
    backend = rt.backend("60%", **QUICK)
    compiled = torch.compile(model, backend=backend)
    for rows in (512, 300):
        for each in (compiled, eager):
            torch.manual_seed(3)
            step(each, {"x": batch["x"][:rows]})
        assert_identical(*([*(p.grad for p in m.parameters()), *m.buffers()] for m in (model, eager)))
    assert backend.plans[-1].overhead > 0


def on_the_meta_device():
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(2**20, 2**20), nn.GELU()), (torch.empty(8, 2**20),)


def test_the_command_traces_a_model_too_large_to_run(cli, tmp_path):
    assert cli("trace", f"{__name__}:on_the_meta_device", "--output", tmp_path / "graph.json")[0] == 0
    assert ro.read_graph(tmp_path / "graph.json").fixed_ram == 4 * (2**40 + 9 * 2**20)
    assert cli("trace", "no_such_module:build", "--output", tmp_path / "graph.json")[0] == 2


def test_the_core_imports_no_framework():
    code = "import sys, remat_opt as ro; ro.solve('example:chain:4', 4)"
    code += "; print({'torch', 'ray', 'matplotlib'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
