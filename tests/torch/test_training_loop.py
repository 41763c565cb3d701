"""A budget over a whole training loop: every way into the model, the optimizer, and the code in between."""

import copy
import gc
import threading
import types
import weakref
from contextlib import nullcontext

import pytest

import remat_opt as ro
from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import remat_opt.torch as rt
from remat_opt._support.garbage import pausing_collection
from tests.support.torch_checks import assert_identical
from tests.support.torch_models import peak_of

pytestmark = [
    pytest.mark.usefixtures("seeded_torch"),
    pytest.mark.filterwarnings("error::remat_opt.errors.BudgetWarning"),
]

ROWS, WIDTH = 1024, 32
QUICK = {"gap": 0.05}


def block():
    return nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, WIDTH))


class Network(nn.Module):
    def __init__(self, depth=8, classes=WIDTH):
        super().__init__()
        self.layers, self.head = nn.ModuleList(block() for _ in range(depth)), nn.Linear(WIDTH, classes)

    def features(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x

    def forward(self, x):
        return self.head(self.features(x))


def rows(count=ROWS):
    return torch.randn(count, WIDTH)


def weight_bytes(models):
    return sum(x.nbytes for model in models for x in model.state_dict().values())


def check(step, models, share=0.5, *, block=False, count=4, optimizer=torch.optim.AdamW, **options):
    """`step(x, *models)` in a loop gives the plain weights, in a share of the room that it takes plainly.

    The first model is wrapped, or else the loop is in a block. Returns the wrapper or the block.
    """

    def run(budget):
        own, x = copy.deepcopy(models), data.clone()
        planned = budget and (rt.budget if block else lambda *a, **k: rt.wrap(own[0], *a, **k))(
            budget, **QUICK | options
        )
        used = [planned, *own[1:]] if budget and not block else own
        optimizers = [optimizer(model.parameters(), lr=1e-3) for model in own]

        def loop():
            with planned if budget and block else nullcontext():
                for _ in range(count):
                    step(x, *used)
                    for each in optimizers:
                        each.step(), each.zero_grad()

        torch.manual_seed(1)
        peak = peak_of(loop)
        state = sum(x.nbytes for each in optimizers for y in each.state.values() for x in y.values())
        return [x.state_dict() for x in own], peak, state, planned

    data = rows()
    expected, plain_peak, state, _ = run(None)
    room = state + int(share * (plain_peak - state))
    found, peak, _, planned = run(weight_bytes(models if block else models[:1]) + data.nbytes + room)
    assert_identical(found, expected)
    assert peak <= room
    assert planned.plan.peak_ram <= planned.plan.budget
    return planned


def assign_forward(model):
    if not vars(model).get("is_patched"):
        model.forward = types.MethodType(lambda self, x: self.features(x).abs().mean(), model)
        model.is_patched = True
    return model


def through_parts(x, model):
    for layer in model.layers:
        x = x + layer(x)
    model.head(x).square().mean().backward()


def with_a_penalty(x, model):
    x = x.detach().requires_grad_()
    scores = model.head(model.features(x))
    (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    (scores.mean() + slope.square().mean()).backward()


WAYS_IN = {
    "forward": lambda x, model: model(x).square().mean().backward(),
    "an assigned forward": lambda x, model: assign_forward(model)(x).backward(),
    "another method": lambda x, model: model.features(x).square().mean().backward(),
    "its parts": through_parts,
    "twice": lambda x, model: (model(x) - model(x.flip(0))).square().mean().backward(),
    "accumulating": lambda x, model: [model(part).mean().backward() for part in (x, x[:900])],
}


@pytest.mark.parametrize("block", [False, True], ids=["wrapped", "in a block"])
@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_into_the_model(way, block):
    check(WAYS_IN[way], [Network()], block=block)


def test_a_part_stays_the_same_object_and_the_plain_model_stays_unplanned():
    model = nn.Sequential(Network(), nn.Tanh())
    wrapped = rt.wrap(model, "60%", **QUICK)
    assert wrapped[0] is model[0]
    model(rows()).sum().backward()
    assert wrapped.plan is None
    wrapped[0](rows()).sum().backward()
    assert wrapped.plan.overhead > 0


def test_a_method_may_be_a_whole_loop_or_compute_nothing():
    class Fitting(Network):
        def fit(self, x):
            for _ in range(2):
                self.features(x).square().mean().backward()
            return self.describe(x)

        def describe(self, x):
            return float(x.mean())

    check(lambda x, model: model.fit(x), [Fitting()])


def test_a_method_whose_step_has_no_plan_is_tried_again_with_a_split():
    class Classifier(Network):
        def loss(self, x, labels):
            return functional.cross_entropy(self(x), labels)

    model, x, labels = Classifier(1, 2000), rows(), torch.randint(2000, (ROWS,))
    wrapped = rt.wrap(model, "20%")
    torch.manual_seed(0)
    loss = wrapped.loss(x, labels)
    torch.manual_seed(0)
    torch.testing.assert_close(loss, model.loss(x, labels))
    assert any("split" in name for name in wrapped.graph.order)
    with pytest.raises(ro.NoPlanError, match="weights and buffers"):
        rt.wrap(model, "100KiB").loss(x, labels)


def test_other_methods_keep_the_budget_of_a_saved_plan():
    model, x = Network(), rows()
    wrapped = rt.wrap(model, plan=rt.wrap(model, "50%", x, **QUICK).plan)
    peak = peak_of(lambda: wrapped.features(x).sum().backward())
    assert peak + weight_bytes([model]) + x.nbytes <= rt.wrap(model, "50%", x, **QUICK).plan.budget


def heavy_loss(x, model):
    scores = model(x)
    functional.cross_entropy(scores.repeat(1, 6), x.argmax(1)).backward()


def with_a_teacher(x, model, teacher):
    scores = model(x)
    with torch.no_grad():
        target = teacher(x.repeat(2, 1))[:ROWS].softmax(-1)
    functional.kl_div(scores.log_softmax(-1), target, reduction="batchmean").backward()


@pytest.mark.parametrize("block", [False, True], ids=["wrapped", "in a block"])
def test_code_between_the_passes_gets_its_room(block):
    check(heavy_loss, [Network()], 0.6, block=block)
    check(with_a_teacher, [Network(), Network(2)], 0.6, block=block)


def test_the_results_of_the_step_before_count_while_the_loop_holds_them():
    kept = {}

    def step(x, model):
        kept[id(model)] = scores = model(x)
        scores.mean().backward()

    check(step, [Network(classes=120)], 0.6, split=False)


def test_a_branch_that_had_no_backward_pass_counts_while_the_loop_holds_it():
    kept = {}

    def step(x, model):
        unused, used = model.head(x).exp().sin().cos().tanh(), model(x)
        used.mean().backward()
        kept[id(model)] = unused

    check(step, [Network()], 0.65, block=True)


def test_code_between_the_passes_that_cannot_fit_says_so():
    scores = rt.wrap(Network(), "3MiB", **QUICK)(rows())
    with pytest.warns(ro.BudgetWarning, match="between its passes"):
        (scores @ scores.T).mean().backward()


def test_a_trace_leaves_room_for_the_loss_once_it_has_seen_it():
    model, x, budget = Network(4), rows(), int(4.5 * 2**20)
    wrapped = rt.wrap(model, budget, reorder=True, **QUICK)
    with pytest.warns(ro.BudgetWarning, match="Later steps will leave room"):
        heavy_loss(x, wrapped)
    model.zero_grad()
    assert peak_of(lambda: heavy_loss(x, wrapped)) + weight_bytes([model]) + x.nbytes <= budget


def adversarial(x, generator, critic):
    critic(x).mean().neg().backward()
    fake = generator(torch.randn_like(x))
    critic(fake.detach()).mean().backward()
    critic(fake).square().mean().backward()


def functional_only(x, weights):
    for weight in weights:
        x = functional.gelu(x @ weight).tanh()
    x.square().mean().backward()


def recurrent(x, cell):
    state = None
    for _ in range(10):
        state = cell(x, state)
    state.square().mean().backward()


def validating_with_gradients_on(x, model):
    model(x).mean().backward()
    for _ in range(3):
        scores = model.head(model.features(x[:256]))
    assert scores.requires_grad


BLOCKS = {
    "a GAN": lambda: (adversarial, [Network(4), Network(4, 1)], 0.5),
    "no module": lambda: (
        functional_only,
        [nn.ParameterList(torch.randn(WIDTH, WIDTH) / 6 for _ in range(16))],
        0.5,
    ),
    "a cell in a loop": lambda: (recurrent, [nn.GRUCell(WIDTH, WIDTH)], 0.5),
    "a gradient penalty": lambda: (with_a_penalty, [Network(4)], 0.7),
    "validation with gradients on": lambda: (validating_with_gradients_on, [Network()], 0.6),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_covers_whatever_trains_in_it(name):
    check(*BLOCKS[name](), block=True)


def test_a_block_counts_the_tensors_that_it_makes():
    model, x = Network(), rows()
    with rt.budget("6MiB", **QUICK) as budget:
        data = torch.ones(2**19)
        peak = peak_of(lambda: [model(x).sum().backward() for _ in range(3)])
        with pytest.warns(ro.BudgetWarning, match="The program goes"):
            data.repeat(4)
    assert data.nbytes + peak + weight_bytes([model]) + x.nbytes <= 6 * 2**20
    assert rt.report(budget).memory["other tensors of the program"] >= data.nbytes


def test_a_plan_takes_back_the_room_that_the_program_has_freed():
    model, x = Network(), rows()
    with rt.budget("8MiB", **QUICK) as budget:
        data = torch.ones(2**20)
        for step in range(6):
            data = data if step < 3 else None
            model(x).sum().backward()
            assert (budget.plan.overhead > 0) == (step < 3) or step == 3


def test_a_block_takes_a_share_and_can_be_entered_again():
    model, x, budget = Network(), rows(), rt.budget("50%", **QUICK)
    plain = peak_of(lambda: through_parts(x, model))
    for _ in range(2):
        model.zero_grad()
        with budget:
            assert peak_of(lambda: through_parts(x, model)) <= 0.52 * plain


def test_nothing_stays_on_afterwards():
    def is_clean():
        return not torch.overrides.has_torch_function([x]) and nn.Module.__call__ is usual

    gc.collect()
    x, usual = rows(), nn.Module.__call__
    wrapped = rt.wrap(Network(), "1GiB")
    with torch.device("cpu"):
        loss = wrapped(x).sum()
    torch.func.grad(lambda y: y.sin().sum())(x)
    loss.backward()
    assert is_clean()
    torch.set_default_device("cpu")
    loss = wrapped(x).sum()
    torch.set_default_device(None)
    loss.backward()
    assert is_clean()
    with pytest.raises(ZeroDivisionError), rt.budget("1GiB"):
        Network().features(x), 1 / 0
    functional.relu(x)
    assert is_clean()


def test_pytorchs_own_attention_keeps_its_kernels_for_evaluation():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval().requires_grad_(False), torch.randn(4, 9, WIDTH)
    mask, head = torch.arange(9) >= torch.tensor([[9], [3], [5], [7]]), nn.Linear(WIDTH, 2)
    expected = head(encoder(x, src_key_padding_mask=mask))
    with rt.budget("1MiB"):
        assert_identical(head(encoder(x, src_key_padding_mask=mask)), expected)
    assert_identical(rt.wrap(lambda: head(encoder(x, src_key_padding_mask=mask)), "1MiB")(), expected)
    with torch.no_grad():
        assert_identical(head(rt.wrap(encoder, "1MiB").forward(x, src_key_padding_mask=mask)), expected)


def test_training_on_another_thread_is_not_passed_over_in_silence():
    model = Network(1)
    with pytest.warns(ro.BudgetWarning, match="another thread"), rt.budget("1GiB"):
        (thread := threading.Thread(target=model, args=(rows(),))).start(), thread.join()


class Checkpointed(Network):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def features(self, x):
        x = x.detach().requires_grad_()
        for layer in self.layers:
            x = x + checkpoint(layer, x, **self.options)
        return x


@pytest.mark.parametrize("block", [False, True], ids=["wrapped", "in a block"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing_gives_way_to_the_plan(reentrant, block):
    calls = []

    def step(x, model):
        with model.layers[0].register_forward_pre_hook(lambda *_: calls.append(1)):
            model(x).square().mean().backward()

    model = Checkpointed(use_reentrant=reentrant)
    tight, roomy = (check(step, [model], share, block=block).plan.overhead for share in (1.05, 8))
    assert (tight > 0, roomy) == (True, 0)
    assert len(calls) == 2 * (8 + 4)  # the plain model runs each block twice


def test_a_reentrant_checkpoint_of_inputs_with_no_gradient_still_trains_nothing():
    model = block()
    with pytest.warns(UserWarning, match="None of the inputs"):
        assert not rt.wrap(lambda x: checkpoint(model, x, use_reentrant=True), "1GiB")(rows()).requires_grad


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(3000, WIDTH), nn.Linear(WIDTH, 3000)
        self.wide = nn.Sequential(nn.Linear(WIDTH, 2048), nn.GELU(), nn.Linear(2048, WIDTH))

    def forward(self, tokens):
        logits = self.head(self.wide(self.embed(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()), logits


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_split_only_where_it_must_be(context):
    model, tokens, found = Language().eval(), torch.randint(3000, (4, 256)), []
    wrapped = rt.wrap(model, weight_bytes([model]) + 6 * 2**20)
    with context():
        assert peak_of(lambda: found.append(wrapped(tokens)[0])) <= 6 * 2**20
        torch.testing.assert_close(found[0], model(tokens)[0])
        loss, logits = wrapped(tokens[:1, :64])
        assert_identical((loss, logits.clone()), model(tokens[:1, :64]))


def test_evaluation_that_cannot_fit_says_so():
    with torch.no_grad(), pytest.warns(ro.BudgetWarning, match="Network with no gradients goes"):
        rt.wrap(Network(), "1MiB")(rows(8192))


def wide_stack():
    return nn.Sequential(*(x for _ in range(12) for x in (nn.Linear(128, 128), nn.Tanh())))


@pytest.mark.parametrize(
    ("kind", "options", "copies"),
    [
        (torch.optim.AdamW, {"foreach": True}, 2),
        (torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "foreach": True}, 3),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "foreach": True}, 1),
        (torch.optim.Adagrad, {"foreach": True}, 1),
    ],
)
def test_the_optimizers_state_and_temporaries_fit_from_the_first_step(kind, options, copies):
    plain, x = wide_stack(), torch.randn(128, 128)
    model, size = copy.deepcopy(plain), weight_bytes([plain])
    budget = int((2.6 + copies) * size)

    def train(model):
        optimizer = kind(model.parameters(), lr=1e-2, **options)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in range(3):
            model(x).square().mean().backward()
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        assert len(optimizer.state_dict()["param_groups"]) == 1

    wrapped = rt.wrap(model, budget, **QUICK)
    assert size + x.nbytes + peak_of(lambda: train(wrapped)) <= budget < size + peak_of(lambda: train(plain))
    assert_identical(model.state_dict(), plain.state_dict())


def test_state_that_cannot_fit_is_refused_before_it_exists():
    model = wide_stack()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ro.NoPlanError, match=r"optimizer state +1\.51 MiB"):
        rt.wrap(model, 3 * weight_bytes([model]), page_state=False)(torch.randn(16, 128))
    assert not optimizer.state


def test_an_optimizer_of_ones_own_is_counted_once_it_has_state():
    class Signs(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for x in self.param_groups[0]["params"]:
                self.state[x].setdefault("history", torch.zeros(8, *x.shape))[0].add_(x.grad)
                x.sub_(1e-3 * self.state[x]["history"][0].sign())

    wrapped = check(WAYS_IN["forward"], [Network()], optimizer=Signs)
    assert rt.report(wrapped).memory["optimizer state"] == 8 * weight_bytes([wrapped])


def test_what_an_unknown_optimizer_holds_during_its_step_counts():
    def step(x, model):
        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        (optimizer := torch.optim.LBFGS(model.parameters(), max_iter=4)).step(closure)

    check(step, [Network()], 0.65, count=2, optimizer=torch.optim.SGD)


@pytest.mark.parametrize("block", [False, True], ids=["wrapped", "in a block"])
def test_a_discarded_model_is_freed_at_once(block):
    torch.optim.Adam(nn.Linear(1, 1).parameters())  # the first one's imports leave garbage of their own
    with pausing_collection(), rt.budget("4MiB", **QUICK) if block else nullcontext():
        model = rt.wrap(Network(), "4MiB", **QUICK)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(rows()).mean().backward(), optimizer.step()
        weight = weakref.ref(next(model.parameters()))
        del model, optimizer
        assert weight() is None


def test_a_look_at_a_weight_is_no_part_of_the_next_step():
    looks = []

    def step(x, model):
        looks.append(model[0].weight.sum() + model[0].bias.norm())
        model.zero_grad()
        model(x[:16].repeat(1, 4)).mean().backward()

    check(step, [wide_stack()], 1.1, block=True)


def test_a_block_counts_what_it_loads_and_tells_of_each_larger_overrun(tmp_path):
    torch.save(rows(16 * ROWS), tmp_path / "data")
    model = Network()
    with rt.budget("6MiB", **QUICK):
        data = torch.load(tmp_path / "data")
        assert peak_of(lambda: model(data[:ROWS]).sum().backward()) + data.nbytes <= 6 * 2**20
        for copies in (3, 30):
            with pytest.warns(ro.BudgetWarning, match="The program goes"):
                data.repeat(copies, 1)
    with pytest.warns(ro.BudgetWarning, match="Before its first step"), rt.budget("6MiB", **QUICK):
        model(rows(64 * ROWS)[:8].clone()).sum().backward()


def test_gradients_that_the_caller_collects_count():
    def step(x, model):
        scores, wanted = model(x.view(-1, 128)), [*model.parameters()]
        return [torch.autograd.grad(scores[:, n].sum(), wanted, retain_graph=True) for n in range(3)]

    check(step, [wide_stack()], 0.95, optimizer=torch.optim.SGD)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_exporting_sees_the_plain_model():
    model, x = Network(2).eval(), rows(8)
    wrapped = rt.wrap(model, "1MiB")
    assert_identical(torch.export.export(wrapped, (x,)).module()(x), model(x))
    assert_identical(torch.jit.trace(wrapped, x)(x), model(x))
    with rt.budget("1MiB"):
        model(x).sum().backward()
        assert_identical(torch.jit.trace(model, x)(x), model(x))


def test_tensors_on_an_input_object_count():
    x, model = rows(), Network()
    data = types.SimpleNamespace(store=types.SimpleNamespace(table={"x": x, "unread": torch.ones(2**18)}))
    wrapped = rt.wrap(lambda data: model(data.store.table["x"]).sum(), "4MiB", **QUICK)
    peak = peak_of(lambda: wrapped(data).backward())
    assert peak + weight_bytes([model]) + x.nbytes + 2**20 <= 4 * 2**20


def test_a_new_temporary_in_a_step_that_fitted():
    class Logged(Network):
        calls = 0

        def forward(self, x):
            features, self.calls = self.features(x), self.calls + 1
            if self.calls == 4:
                self.spread = float((features.detach() @ features.detach().T).mean())
            return features

    check(WAYS_IN["forward"], [Logged()], 0.85, count=6)
