"""The traced executor gives eager's results and side effects, or refuses and leaves the model as it was."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import io
import itertools
import logging
import os
import random
import re
import time
import types
import warnings
import weakref

import pytest

import remat_opt as ro
from tests.support import RELEASED
from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import remat_opt.torch as rt
from remat_opt.torch.traced import whole
from remat_opt.torch.traced.call import Request
from tests.support.torch_checks import assert_identical, assert_like_eager, is_on_tape
from tests.support.torch_models import MODELS

SCALE = 2.0
OPTIONS = types.ModuleType("options")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Tracing makes much garbage, and each full collection would walk all of the imported libraries."""
    gc.freeze()
    yield
    gc.unfreeze()


def traced(model, budget="100%", **options):
    """A constraint, even an empty one, asks for a trace."""
    constraints = [ro.constraints.NeverPage([])]
    return rt.wrap(model, budget, costs="estimate", constraints=constraints, gap=0.05, **options)


class Doing(nn.Linear):
    def __init__(self, action, **attributes):
        super().__init__(4, 4)
        self.action = action
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.action(self, functional.linear(x, self.weight, self.bias))


def nested(action=lambda m, y: y, **attributes):
    """The acting layer is `0.block`."""
    inner = nn.Sequential(collections.OrderedDict(block=Doing(action, **attributes)))
    return nn.Sequential(inner, nn.Tanh())


def step(model, run, *args):
    torch.manual_seed(1)
    model.zero_grad()
    result = run(*(args or [torch.randn(8, 4)]))
    result.square().sum().backward()
    return result.detach(), [p.grad for p in model.parameters()], torch.rand(1)


def assert_step_like_eager(wrapped, model, *args):
    assert_like_eager(wrapped, model, lambda each: step(model, each, *args))


def assert_follows(model, change):
    wrapped = traced(model)
    before = step(model, wrapped)
    graph = wrapped.graph
    assert_identical(step(model, wrapped), before)
    assert wrapped.graph is graph
    change()
    assert_step_like_eager(wrapped, model)
    with pytest.raises(AssertionError):
        assert_identical(step(model, wrapped), before)


def assert_no_stand_ins(*roots):
    pending, seen = list(roots), set()
    while pending:
        value = pending.pop()
        if id(value) not in seen and not isinstance(value, type | types.ModuleType | types.FunctionType):
            seen.add(id(value))
            assert not (isinstance(value, torch.Tensor) and is_fake(value))
            pending += [] if isinstance(value, torch.Tensor) else gc.get_referents(value)
    assert not torch.compiler.is_compiling()


def refusal(model, problem, function):
    """The error names the acting layer and a line of `function`, and the model is intact."""
    state, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    with pytest.raises(ro.TraceError, match=problem) as caught:
        traced(model)(torch.ones(8, 4))
    layer, line = re.match(rf"In (\S+) \({re.escape(__file__)}:(\d+)\)", str(caught.value)).groups()
    assert layer == "0.block"
    assert int(line) in {number for _, _, number in function.__code__.co_lines()}
    assert "drop plan=" in str(caught.value)
    assert_no_stand_ins(model)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_identical(model.state_dict(), state)


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float


class Config:
    shared = 2.0

    def __init__(self):
        self.scale = 2.0


def setting(name):
    return lambda holder: setattr(holder, name, 3.0)


def item(key):
    return lambda holder: holder.__setitem__(key, 3.0)


HELD = {
    "dict": (lambda: {"a": 2.0}, lambda h: h["a"], item("a")),
    "absent key": (dict, lambda h: h.get("a", 2.0), item("a")),
    "nested list": (lambda: ({"a": [2.0]},), lambda h: h[0]["a"][0], lambda h: item(0)(h[0]["a"])),
    "set": (lambda: {1}, len, lambda h: h.add(2)),
    "deque": (lambda: collections.deque([2.0], 1), lambda h: h[0], lambda h: h.append(3.0)),
    "order": (
        lambda: collections.OrderedDict(a=2, b=3),
        lambda h: next(iter(h.values())),
        lambda h: h.move_to_end("a"),
    ),
    "user dict": (lambda: collections.UserDict(a=2.0), lambda h: h["a"], item("a")),
    "array": (lambda: np.full(2, 2.0), lambda h: float(h[1]), item(1)),
    "object": (Config, lambda h: h.scale, setting("scale")),
    "shadowed": (Config, lambda h: h.shared, setting("shared")),
    "computed name": (Config, lambda h: getattr(h, "elacs"[::-1]), setting("scale")),
    "vars": (Config, lambda h: sum(vars(h).values()), setting("other")),
    "slots": (lambda: Slotted(2.0), lambda h: h.scale, setting("scale")),
    "namespace": (types.SimpleNamespace, lambda h: getattr(h, "scale", 2.0), setting("scale")),
    "arguments": (lambda: argparse.Namespace(scale=2.0), lambda h: h.scale, setting("scale")),
    "module": (lambda: types.ModuleType("fresh"), lambda h: getattr(h, "scale", 2.0), setting("scale")),
    "partial": (lambda: functools.partial(sum, [2.0]), lambda h: h(), lambda h: h.args[0].append(1)),
    "tensor": (lambda: [torch.ones(4)], lambda h: h[0], lambda h: item(0)(h[0])),
    "tensor's number": (lambda: [torch.ones(())], lambda h: float(2 * h[0]), lambda h: h[0].add_(1)),
    "tensor in a tensor": (lambda: [torch.ones(())], torch.tensor, lambda h: h[0].add_(1)),
    "tensor's element": (lambda: [torch.ones(2)], lambda h: h[0][1], lambda h: h[0].add_(1)),
    "tensor's values": (lambda: [torch.tensor([2])], lambda h: h[0].tolist()[0], lambda h: h[0].add_(1)),
    "numpy number": (lambda: [np.float64(2)], lambda h: np.sqrt(h[0]), item(0)),
}


@pytest.mark.parametrize("kind", HELD)
def test_a_held_value_is_followed(kind):
    make, read, change = HELD[kind]
    model = nested(lambda m, y: y * read(m.held), held=make())
    assert_follows(model, lambda: change(model[0].block.held))


def doubled(module, args, result):
    return 2 * result


STRUCTURE = {
    "swapped": lambda m: m.__setitem__(1, nn.Sigmoid()),
    "added": lambda m: m.append(nn.Sigmoid()),
    "removed": lambda m: m.pop(1),
    "new class": lambda m: setattr(m[1], "__class__", nn.Sigmoid),
    "instance forward": lambda m: setattr(m[1], "forward", torch.sin),
    "no bias": lambda m: setattr(m[0].block, "bias", None),
    "parametrized": lambda m: nn.utils.parametrize.register_parametrization(m[0].block, "weight", nn.Tanh()),
    "forward hook": lambda m: m[1].register_forward_hook(doubled),
    "pre-hook": lambda m: m[1].register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "parameter hook": lambda m: m[0].block.weight.register_hook(lambda gradient: 2 * gradient),
}


@pytest.mark.parametrize("kind", STRUCTURE)
def test_a_change_of_structure_is_followed(kind):
    model = nested()
    assert_follows(model, lambda: STRUCTURE[kind](model))


OUTSIDE = {
    "global": (lambda m, y: y * SCALE, lambda patch: patch.setitem(globals(), "SCALE", 3.0)),
    "module": (lambda m, y: y * OPTIONS.scale, lambda patch: patch.setattr(OPTIONS, "scale", 3.0)),
    "class attribute": (lambda m, y: y * Config.shared, lambda patch: patch.setattr(Config, "shared", 3.0)),
    "class forward": (lambda m, y: y, lambda patch: patch.setattr(nn.Tanh, "forward", lambda m, x: x.sin())),
    "torch function": (lambda m, y: y, lambda patch: patch.setattr(torch, "tanh", torch.sin)),
    "environment": (
        lambda m, y: y * int(os.getenv("FACTOR", "2")),
        lambda patch: patch.setenv("FACTOR", "3"),
    ),
    "tensor attribute": (lambda m, y: y * m.weight.scale, None),
}


@pytest.mark.parametrize("kind", OUTSIDE)
def test_state_outside_the_model_is_followed(kind, monkeypatch):
    action, change = OUTSIDE[kind]
    model = nested(action)
    OPTIONS.scale = model[0].block.weight.scale = 2.0
    assert_follows(model, lambda: change(monkeypatch) if change else setting("scale")(model[0].block.weight))


def test_a_closure_is_followed_through_a_decorator():
    scale = 2.0

    @torch.enable_grad()
    def action(module, y):
        return y * scale

    def change():
        nonlocal scale
        scale = 3.0

    assert_follows(nested(action), change)


def test_a_value_read_in_the_backward_pass_is_followed():
    scale = torch.ones(())
    model = nested(lambda m, y: (y.register_hook(lambda gradient: gradient * scale), y)[1])
    assert_follows(model, lambda: scale.add_(1))


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_of_a_module_is_refused(register):
    model = nested()
    wrapped = traced(model)
    step(model, wrapped)
    getattr(model[1], register)(lambda *_: None)
    with pytest.raises(ro.TraceError, match="backwards hooks"):
        step(model, wrapped)


def test_a_global_hook_is_followed(request):
    register = nn.modules.module.register_module_forward_hook
    assert_follows(nested(), lambda: request.addfinalizer(register(doubled).remove))


def test_the_default_dtype_is_followed(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    model, x = nested(lambda m, y: y * torch.ones(4)), torch.randn(8, 4)
    wrapped = traced(model)
    wrapped(x)
    torch.set_default_dtype(torch.float64)
    assert_step_like_eager(wrapped, model, x)


def test_the_attention_backend_is_followed():
    wrapped = traced(nested(lambda m, y: functional.scaled_dot_product_attention(*[y[None, None]] * 3)))
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(backend):
            wrapped(torch.randn(8, 4))
        assert any("flash" in node.id for node in wrapped.graph.nodes) == (backend != SDPBackend.MATH)


def test_an_adapter_scale_is_followed():
    need_module("peft")
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config)
    assert_follows(model, lambda: model.get_submodule("base_model.model.0").set_scale("default", 0.25))


class Pair(nn.Linear):
    def __init__(self, action):
        super().__init__(4, 4)
        self.action = action

    def forward(self, a, b):
        return super().forward(self.action(a, b))


def test_arguments_that_are_one_tensor():
    model, x = Pair(lambda a, b: a + b if a is b else a - b), torch.randn(8, 4)
    wrapped = traced(model)
    for other in (x.clone(), x, x.clone()):
        assert_step_like_eager(wrapped, model, x, other)
    model, twin = Pair(lambda a, b: a.add_(1) * b), x.clone()
    wrapped = traced(model)
    assert_identical((wrapped(x, x), x), (model(twin, twin), twin))
    with pytest.raises(ro.TraceError, match="shares memory"):
        wrapped(x, x[:])
    wrapped(x[:4], x[4:])


def test_what_the_code_does_not_read_may_change(monkeypatch):
    model = nested(lambda m, y: y * m.config.scale, config=Config(), history=[])
    wrapped, block = traced(model), model[0].block
    step(model, wrapped)
    graph = wrapped.graph
    block.history.append(1)
    block.config.steps, block.config.scale = 1, float("2")
    block.weight = nn.Parameter(torch.randn(4, 4))
    monkeypatch.setenv("UNREAD", "1")
    copy.deepcopy(model)
    assert_step_like_eager(wrapped, model)
    assert wrapped.graph is graph


def test_a_new_value_keeps_the_plan_and_is_logged(caplog):
    model = nested(lambda m, y: y * m.scale, scale=2.0)
    wrapped = traced(model)
    step(model, wrapped)
    plan, model[0].block.scale = wrapped.plan, 3.0
    with caplog.at_level(logging.INFO, "remat_opt.torch"):
        assert_step_like_eager(wrapped, model)
    assert wrapped.plan.schedule is plan.schedule
    assert "Tracing Sequential again" in caplog.text


def test_any_number_of_shapes_is_traced(monkeypatch):
    monkeypatch.setattr(whole, "MOST_TRACES", 2)
    model = nested()
    wrapped = traced(model)
    for rows in range(1, 8):
        assert_step_like_eager(wrapped, model, torch.randn(rows, 4))


def test_a_removed_layer_and_a_dropped_wrapper_are_let_go():
    model = nested()
    wrapped, removed = traced(model), weakref.ref(model[0].block.weight)
    step(model, wrapped)
    model[0].block = nn.Linear(4, 4)
    step(model, wrapped)
    gc.collect()
    assert removed() is None
    weight = weakref.ref(model[0].block.weight)
    del model, wrapped
    gc.collect()
    assert weight() is None


def test_a_plan_that_the_release_saved_still_trains():
    blocks = ([nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 16)] for _ in range(3))
    model, x = nn.Sequential(*(nn.Sequential(*layers) for layers in blocks)), torch.randn(1024, 16)
    wrapped = rt.wrap(model, plan=RELEASED / "torch-traced-plan.json", costs="estimate")
    assert_step_like_eager(wrapped, model, x)
    assert wrapped.plan.overhead > 0
    assert wrapped.plan.peak_ram <= wrapped.plan.budget


def test_a_saved_plan_is_checked_again():
    model, x = nested(lambda m, y: y * m.scale, scale=2.0), torch.randn(8, 4)
    plan = ro.solve(rt.trace(model, x, costs="estimate"), "100%")
    wrapped = rt.wrap(model, args=x, plan=plan, costs="estimate")
    model[0].block.scale = 3.0
    assert_identical(step(model, wrapped), step(model, model))
    model[1] = nn.Sigmoid()
    with pytest.raises(ro.PlanError, match="another graph"):
        wrapped(x)


def keeps_its_first_result(module, y):
    if module.last is None:
        module.last = y.detach()
    return y - module.last


def starts_a_counter(module, y):
    module.last = torch.zeros(()) if module.last is None else module.last.add_(1)
    return y + module.last


def starts_a_log(module, y):
    vars(module).setdefault("fresh", []).append(1)
    return y


EFFECTS = {
    "counter": lambda m, y: setattr(m, "calls", m.calls + 1) or y,
    "list": lambda m, y: m.log.append(y) or y,
    "dict": lambda m, y: m.table.update(last=y) or y,
    "attribute": lambda m, y: setattr(m, "last", y) or y,
    "object": lambda m, y: setattr(m.config, "scale", y.sum()) or y,
    "slot": lambda m, y: setattr(m.slotted, "scale", m.slotted.scale + 1) or y,
    "array": lambda m, y: (np.add(m.array, 1, out=m.array), y)[1],
    "new buffer": lambda m, y: m.register_buffer("last_seen", y.detach()) or y,
    "iterator": lambda m, y: y * next(m.counter),
    "own generator": lambda m, y: y * m.python.random(),
    "gradient": lambda m, y: y if m.bias.grad is None else -y,
    "first result": keeps_its_first_result,
    "tensor counter": starts_a_counter,
    "new list": starts_a_log,
}


def state_of(block):
    held = block.calls, block.log, block.table, block.last, block.config.scale, block.slotted.scale
    return [*held, block.array, getattr(block, "fresh", []), next(block.counter), *block.buffers()]


@pytest.mark.parametrize("kind", EFFECTS)
def test_a_side_effect_happens_once_a_step(kind):
    def build():
        torch.manual_seed(0)
        state = {"calls": 0, "log": [], "table": {}, "last": None, "slotted": Slotted(1), "config": Config()}
        sources = {"counter": itertools.count(), "python": random.Random(0)}
        return nested(EFFECTS[kind], array=np.zeros(2), **state, **sources)

    model, eager = build(), build()
    wrapped = traced(model)
    for _ in range(3):
        assert_identical(step(model, wrapped), step(eager, eager))
    assert_identical(state_of(model[0].block), state_of(eager[0].block))
    assert_no_stand_ins(model)


def test_what_a_hook_collects_takes_gradients():
    model, features = nested(), []
    model[0].block.register_forward_hook(lambda module, inputs, result: features.append(result))
    runs = (lambda x, run=run: run(x) + features.pop() for run in (traced(model), model))
    assert_identical(*(step(model, run) for run in runs))


def test_an_argument_is_changed_as_in_eager():
    given = {"scale": 2}
    traced(Pair(lambda a, b: a * b.pop("scale")))(torch.ones(4), given)
    assert given == {}


def swallows_the_refusal(module, y):
    try:
        return y * time.time()
    except Exception:
        return y


def fails_after_an_effect(module, y):
    module.log.append(y)
    return y if y.sum() > 0 else -y


def reads_what_it_has_changed(module, y):
    module.steps.add_(1)
    return y * module.steps.item()


UNTRACEABLE = "cannot be traced"
UNFOLLOWED = {
    "clock": (lambda m, y: y * time.perf_counter(), UNTRACEABLE),
    "caught": (swallows_the_refusal, UNTRACEABLE),
    "file": (lambda m, y: y * len(m.file.read(1)), UNTRACEABLE),
    "context": (lambda m, y: y * m.context.get(), UNTRACEABLE),
    "numpy": (lambda m, y: y * np.random.rand(), UNTRACEABLE),
    "own numpy": (lambda m, y: y * m.numpy.random(), UNTRACEABLE),
    "own torch": (lambda m, y: y * torch.rand(4, generator=m.generator), UNTRACEABLE),
    "seed": (lambda m, y: y * torch.rand(4, generator=torch.Generator().manual_seed(3)), UNTRACEABLE),
    "values": (fails_after_an_effect, "depends on a tensor's values"),
    "number": (lambda m, y: y * y.sum().item(), "depends on a tensor's values"),
    "changed number": (reads_what_it_has_changed, "reads a number from it|depends on a tensor's values"),
    "data": (lambda m, y: setattr(m.weight, "data", m.weight.data.sign()) or y, "weight|data"),
    "parameter": (lambda m, y: y + m.bias.detach().add_(1), "changes 0.block.bias in place"),
    "freezing": (lambda m, y: y + m.bias.requires_grad_(False), "requires_grad"),
    "sparse": (lambda m, y: y + functional.embedding(y[:, 0].long(), m.weight, sparse=True), "sparse"),
}


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("kind", UNFOLLOWED)
def test_what_no_guard_can_check_is_refused(kind):
    action, problem = UNFOLLOWED[kind]
    sources = {"numpy": np.random.default_rng(0), "generator": torch.Generator(), "file": io.StringIO("text")}
    model = nested(
        action, context=contextvars.ContextVar("a", default=2), steps=torch.ones(()), log=[], **sources
    )
    block, state = model[0].block, np.random.get_state()[1].tolist()
    refusal(model, problem, action)
    assert (np.random.get_state()[1].tolist(), block.file.tell(), block.log, block.steps) == (state, 0, [], 1)
    assert block.numpy.random() == np.random.default_rng(0).random()


def test_a_frozen_model_runs_though_it_cannot_be_traced():
    model, x = nested(fails_after_an_effect, log=[]).requires_grad_(False), torch.ones(8, 4)
    assert_identical(traced(model)(x), model(x))


@functools.cache
def cached_mask(size):
    return torch.ones(size, size).tril()


def caches_a_mask(module, y):
    if 4 not in module.table:
        module.table[4] = torch.ones(4, 4).tril()
    return y @ module.table[4]


HARMLESS = {
    "functools": lambda m, y: y @ cached_mask(4),
    "mask": caches_a_mask,
    "number": lambda m, y: y * m.table.setdefault("scale", 2.0),
    "logging": lambda m, y: logging.getLogger("model").warning("running") or y,
    "messages": lambda m, y: print(y) or warnings.warn("running", FutureWarning, stacklevel=1) or y,
    "teacher": lambda m, y: y * m.outside[0].detach(),
    "outside": lambda m, y: y * m.outside[0],
    "checkpoint": lambda m, y: checkpoint(lambda z: functional.dropout(z @ m.weight), y, use_reentrant=False),
    "gradient": lambda m, y: torch.autograd.grad(y.sin().sum(), y, create_graph=True)[0],
    "parameters": lambda m, y: y.to(next(m.parameters()).dtype),
}


@pytest.mark.filterwarnings("ignore:running", "ignore:Dynamo detected")
@pytest.mark.parametrize("kind", HARMLESS)
def test_what_is_harmless_is_traced(kind):
    model = nested(HARMLESS[kind], table={}, outside=[torch.ones(4, requires_grad=True)])
    wrapped = traced(model)
    for _ in range(2):
        assert_step_like_eager(wrapped, model)
    assert_no_stand_ins(model, cached_mask(4))


def test_a_flag_is_set_by_the_step_and_not_by_preparing():
    def action(module, y):
        first, module.started = not module.started, True
        return y * (3 if first else 2)

    model = nested(action, started=False)
    nn.utils.spectral_norm(model[0].block)
    eager, wrapped = copy.deepcopy(model), traced(model, args=torch.ones(8, 4))
    assert not model[0].block.started
    for _ in range(3):
        assert_identical(step(model, wrapped), step(eager, eager))
    assert model[0].block.started
    assert_no_stand_ins(model)


def shared_layer():
    layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return nn.Sequential(layer, nn.GELU(), layer)


DERIVED = {
    "shared": shared_layer,
    "spectral": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4))),
    "weight": lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4))),
    "pruned": lambda: nn.Sequential(prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)),
    "parametrized": lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", DERIVED)
def test_shared_and_derived_weights(kind):
    model, eager = (torch.manual_seed(0) and DERIVED[kind]() for _ in range(2))
    wrapped = traced(model)
    for _ in range(3):
        assert_identical((step(model, wrapped), model.state_dict()), (step(eager, eager), eager.state_dict()))
    assert_no_stand_ins(model)


def test_preparing_changes_nothing_when_no_plan_fits():
    model, x = shared_layer().append(nn.Dropout()), torch.randn(64, 4)
    state = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    with pytest.raises(ro.NoPlanError):
        traced(model, "1%", args=x)
    assert_identical((model.state_dict(), torch.get_rng_state()), state)
    assert_no_stand_ins(model)


def test_a_mode_of_the_caller_sees_the_step():
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, model = [], nested()
    with Noting():
        assert_step_like_eager(traced(model), model)
    assert seen.count(torch.ops.aten.tanh.default) == 2


def test_the_budget_is_not_dropped_where_compiling_is_switched_off():
    with torch.compiler.set_stance("force_eager"), pytest.raises(ro.TraceError, match="switched off"):
        traced(nested())(torch.ones(8, 4))


def test_gradients_of_gradients_are_refused():
    x = torch.randn(8, 4, requires_grad=True)
    with pytest.raises(ro.TraceError, match="create_graph"):
        torch.autograd.grad(traced(nested())(x).sum(), x, create_graph=True)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.first, self.second = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        hidden = self.trunk(x)
        return self.first(hidden), (self.second(hidden) * 0).sqrt()  # whose slope is infinite


def test_an_unused_result_gives_no_gradient():
    model = Heads()
    wrapped = traced(model)
    assert_identical(step(model, lambda x: wrapped(x)[0]), step(model, lambda x: model(x)[0]))
    assert model.second.weight.grad is None


@torch.library.custom_op("traced_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rand_like(x) + random.random()


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda context, gradient: gradient)


def test_a_custom_operation_draws_the_same_when_rerun():
    model = nn.Sequential(*(Doing(lambda m, y: jitter(y).sin()) for _ in range(9)))
    x, results = torch.randn(2048, 4), []
    plan = ro.solve(rt.trace(model, x, costs="estimate"), "99%", "chen-sqrt-linear")
    wrapped = rt.wrap(model, args=x, plan=plan, costs="estimate")
    for run in (wrapped, model):
        random.seed(0)
        results.append((step(model, run, x), random.random()))
    assert_identical(*results)
    computed = [node for action, node in wrapped.plan.schedule if action == "compute"]
    assert any("jitter" in node and computed.count(node) > 1 for node in computed)


def test_a_weight_used_twice_under_autocast():
    model = nested(lambda m, y: functional.linear(y.sin(), m.weight, m.bias))
    assert_identical(*(step(model, torch.autocast("cpu")(run)) for run in (traced(model), model)))


class Hoarding(nn.Module):
    """Its list holds every activation, which only a trace can evict."""

    def __init__(self, first):
        super().__init__()
        self.first, self.layers, self.calls = first, nn.ModuleList(nn.Linear(4, 4) for _ in range(12)), 0

    def forward(self, x):
        held = [self.first(self, self.layers[0](x))]
        for layer in self.layers[1:]:
            held.append(layer(held[-1]).tanh())
        return held[-1].sum()


def interpolated(module, y):
    return functional.interpolate(y[None, None], scale_factor=(1.3, 1), mode="bilinear")[0, 0]


def test_a_trace_that_stands_in_keeps_the_kernels():
    model, x = Hoarding(interpolated), torch.randn(2048, 4)
    wrapped = rt.wrap(model, "45%", x, gap=0.05)
    assert not is_on_tape(wrapped)
    assert_step_like_eager(wrapped, model, x)


def test_a_language_model_has_no_side_effect_that_stops_a_trace_from_standing_in():
    model, batch = MODELS["llama"]()
    capturer = whole.Whole(None)
    capturer.inspect(Request(model, model, (), batch), lambda call: None)
    assert not capturer.has_effects


def recurrent(module, y):
    return y + module.cell(y[:2])[0].sum()


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (recurrent, {}),
        (lambda m, y: setattr(m, "calls", m.calls + 1) or y, {}),  # the tape's try has counted already
        (lambda m, y: y, {"time_limit": 0.3}),
    ],
    ids=["other kernels", "side effect", "no time"],
)
def test_a_trace_does_not_stand_in(first, options, caplog):
    model = Hoarding(first)
    model.cell = nn.GRU(4, 4)
    with caplog.at_level(logging.INFO, "remat_opt.torch"), pytest.raises(ro.NoPlanError):
        rt.wrap(model, "45%", gap=0.05, **options)(torch.randn(2048, 4))
    assert "cannot stand in" in caplog.text
    assert model.calls <= 1


def test_a_meta_model_stands_for_a_device():
    with torch.device("meta"):
        attend = functools.partial(functional.scaled_dot_product_attention, dropout_p=0.1)
        model, x = nested(lambda m, y: attend(y, y, y)), torch.empty(1, 1, 512, 4)
    assert rt.trace(model, x, device="cpu").fingerprint == rt.trace(model, x).fingerprint
    if torch.cuda.is_available():
        assert any("attention" in node.id for node in rt.trace(model, x, device="cuda").nodes)
    else:
        with pytest.raises(ro.TraceError, match="without such a device"):
            rt.trace(model, x, device="cuda")


def test_a_language_model_has_layer_names_and_is_traced_once():
    model, batch = MODELS["llama"]()
    wrapped = traced(model)
    wrapped(**batch)
    graph = wrapped.graph
    with torch.no_grad():
        model(**batch)
    assert_identical(wrapped(**batch).loss, model(**batch).loss)
    assert wrapped.graph is graph
    assert {node.extra["layer"] for node in graph.nodes} <= dict(model.named_modules()).keys()
    layer = "model.layers.1.mlp.up_proj"
    products = [node for node in graph.nodes if node.extra["layer"] == layer and node.id.startswith("mm")]
    assert [node.backward for node in products] == [False, True, True]
    assert products[0].label == f"{layer}/{products[0].id}"
