"""Language models with a real vocabulary, against checkpointing with and without a hand-chunked loss."""

import copy
from pathlib import Path

import pytest

from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import remat_opt.torch as rt
from benchmarks.torch_steps import inductor, interleaved_medians, warmed
from tests.support.torch_checks import gradients
from tests.support.torch_models import measured_peak, peak_of, resident_bytes

pytestmark = pytest.mark.usefixtures("cold_cache")

MIB, STEPS, CHUNKS, VOCABULARY = 2**20, 21, 16, 16000
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 6, "num_attention_heads": 4}
DECODER = {**SIZES, "intermediate_size": 344, "num_key_value_heads": 4, "head_dim": 32}
DECODER |= {"use_cache": False, "tie_word_embeddings": True}
MODELS = {
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    "Gemma 2": lambda: transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**DECODER)),
    "Qwen 3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**DECODER)),
    "GPT-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, use_cache=False)),
    "BERT": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, intermediate_size=512)),
}


def build(name):
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (2, 512))
    labels = tokens.masked_fill(torch.rand(2, 512) > 0.15, -100) if name == "BERT" else tokens.clone()
    return MODELS[name]().train(), {"input_ids": tokens, "labels": labels}


def with_checkpointing(model):
    model = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


class HandChunked(nn.Module):
    """Checkpointing, and the head and the loss under `checkpoint` in chunks of rows."""

    def __init__(self, model):
        super().__init__()
        self.model = with_checkpointing(model)

    def forward(self, input_ids, labels):
        model = self.model
        is_masked, cap = hasattr(model, "cls"), getattr(model.config, "final_logit_softcapping", None)
        hidden = model.base_model(input_ids)[0].flatten(0, 1)
        labels = (labels if is_masked else functional.pad(labels, (0, 1), value=-100)[:, 1:]).flatten()

        def summed(rows, targets):
            logits = (model.cls if is_masked else model.lm_head)(rows)
            return functional.cross_entropy(
                torch.tanh(logits / cap) * cap if cap else logits, targets, reduction="sum"
            )

        pieces = zip(hidden.chunk(CHUNKS), labels.chunk(CHUNKS), strict=True)
        return {
            "loss": sum(checkpoint(summed, *piece, use_reentrant=False) for piece in pieces)
            / (labels >= 0).sum()
        }


def settled(model, budget, batch, **options):
    return warmed(rt.wrap(copy.deepcopy(model), budget, **options), batch)


def draw(points, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), dpi=110, layout="constrained")
    axis, ours = figure.subplots(), sorted(point for name, point in points.items() if name.startswith("wrap"))
    axis.plot(*zip(*ours, strict=True), "o-", color="#0072B2", label="remat_opt.torch.wrap")
    for (name, point), marker in zip(
        (x for x in points.items() if not x[0].startswith("wrap")), "s^Dvp*", strict=False
    ):
        color, label = ("#0072B2", "wrap, compiled") if name.startswith("compiled") else ("#D55E00", name)
        axis.plot(*point, marker, ms=8, color=color, mfc="none", label=label)
    axis.set(xlabel="peak above the parameters (MiB)", ylabel="step time / eager's", xlim=(0, None))
    axis.set_ylim(0, 1.1 * max(time for _, time in points.values()))
    axis.set_title("Llama of width 128, with 16,000 tokens, on 2 x 512")
    axis.grid(alpha=0.25)
    axis.legend(frameon=False, loc="lower right")
    figure.savefig(path)


def test_llama(once, report, request):
    model, batch = build("Llama")
    fixed = sum(x.nbytes for x in model.parameters())
    entries = {"eager": model, "checkpointing": with_checkpointing(model)}
    entries["checkpointing and a hand-chunked loss"] = HandChunked(model)
    entries["Inductor"] = inductor(warmed(model, batch), batch, 1.0)
    entries["Inductor, activation_memory_budget=0.2"] = inductor(model, batch, 0.2)
    entries |= {f"wrap at {size} MiB": settled(model, fixed + size * MIB, batch) for size in (26, 29, 50, 90)}
    entries["compiled at 29 MiB"] = settled(model, fixed + 29 * MIB, batch, compile=True)
    peaks = {name: (measured_peak(entry, batch) - fixed) / MIB for name, entry in entries.items()}
    seconds = once(lambda: interleaved_medians(entries, batch, STEPS))
    for name, entry in entries.items():
        error = max(
            (a - b).abs().max().item() for a, b in zip(gradients(entry), gradients(model), strict=True)
        )
        ratio = seconds[name] / seconds["eager"]
        report(f"Llama, {name}: {peaks[name]:.1f} MiB, {ratio:.2f} of {seconds['eager']:.2f} s, {error:.0e}")
        assert error <= 1e-6
        assert not name.endswith("MiB") or peaks[name] <= int(name.split()[2])
    if (path := request.config.getoption("plot")) is not None:
        draw({name: (peaks[name], seconds[name] / seconds["eager"]) for name in entries}, Path(path))
    assert seconds["compiled at 29 MiB"] < seconds["Inductor"]


class Paired(nn.Module):
    """A model with a frozen one beside it, which runs in every step."""

    def __init__(self, model, loss):
        super().__init__()
        self.model, self.frozen, self.loss = (
            copy.deepcopy(model),
            MODELS["Llama"]().requires_grad_(False),
            loss,
        )

    def forward(self, input_ids, labels):
        with torch.no_grad():
            theirs = self.frozen(input_ids).logits
        return {"loss": self.loss(self.model(input_ids).logits, theirs, labels)}


def dpo(ours, theirs, labels):
    """The first sequence is preferred to the second."""
    ours, theirs = (
        x[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None]).sum((1, 2)) for x in (ours, theirs)
    )
    return -functional.logsigmoid(-0.1 * (ours - theirs).diff()).mean()


def kl(ours, theirs, _):
    ours, theirs = ((x / 2).log_softmax(-1).flatten(0, 1) for x in (ours, theirs))
    return functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)


@pytest.mark.parametrize("loss", [dpo, kl])
def test_other_losses(loss, once, report):
    model, batch = build("Llama")
    least = measured_peak(settled(model, "min", batch), batch) - resident_bytes(model, batch)
    eager = Paired(model, loss)
    fixed = resident_bytes(eager, batch)
    entries = {"eager": eager, "ours": settled(eager, fixed + int(1.5 * least), batch)}
    lowest = measured_peak(settled(eager, "min", batch), batch) - fixed
    peaks = {name: measured_peak(entry, batch) - fixed for name, entry in entries.items()}
    seconds = once(lambda: interleaved_medians(entries, batch, STEPS))
    pairs = zip(*(gradients(x.model) for x in entries.values()), strict=True)
    error, ratio = (
        max((a - b).norm().item() / a.norm().item() for a, b in pairs),
        seconds["ours"] / seconds["eager"],
    )
    report(
        f"{loss.__name__}: eager {peaks['eager'] / MIB:.1f} MiB, ours {peaks['ours'] / MIB:.1f} in "
        f"{ratio:.2f} of its time, least {lowest / MIB:.1f}, cross entropy's least {least / MIB:.1f}, "
        f"relative error {error:.0e}"
    )
    assert peaks["ours"] <= 1.5 * least
    assert ratio <= 1.25


@pytest.mark.parametrize("name", [name for name in MODELS if name != "Llama"])
def test_at_the_peak_of_the_hand_recipe(name, once, report):
    model, batch = build(name)
    hand, fixed = HandChunked(model), resident_bytes(model, batch)
    peak = measured_peak(hand, batch)
    wrapped = settled(model, peak, batch)
    ours = measured_peak(wrapped, batch)
    seconds = once(lambda: interleaved_medians({"hand": hand, "ours": wrapped}, batch, STEPS))
    report(
        f"{name}: eager {(measured_peak(model, batch) - fixed) / MIB:.1f} MiB, "
        f"hand {(peak - fixed) / MIB:.1f}, ours {(ours - fixed) / MIB:.1f} "
        f"in {seconds['ours'] / seconds['hand']:.2f} of its time"
    )
    assert ours <= peak


def test_pretrained_distilgpt2(once, report, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", use_cache=False
    ).train()
    tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        Path("LICENSE").read_text()
    ).input_ids
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens[:2048]).view(4, 512)]
    batch = {name: row[None] for name, row in rows[0].items()}
    wrapped = once(lambda: settled(model, 690 * MIB, batch))
    eager, ours = (measured_peak(each, batch) / MIB for each in (model, wrapped))

    def losses(each):
        each.zero_grad()
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=1,
            max_steps=6,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
        )
        trainer = transformers.Trainer(each, arguments, train_dataset=rows)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    with_adam = 690 * MIB + 2 * sum(x.nbytes for x in model.parameters())
    curves = losses(rt.wrap(copy.deepcopy(model), with_adam)), losses(model)
    apart = max(abs(a - b) for a, b in zip(*curves, strict=True))
    report(f"distilgpt2: {eager:.0f} MiB eager, {ours:.0f} wrapped; the losses are within {apart:.0e}")
    assert ours < 700
    assert apart < 1e-3


def test_optimizer_in_backward(once, report):
    torch.manual_seed(0)
    plain, x = (
        nn.Sequential(*(y for _ in range(8) for y in (nn.Linear(1024, 1024), nn.GELU()))),
        torch.randn(256, 1024),
    )
    for parameter in plain.parameters():
        optimizer = torch.optim.SGD([parameter], 0.01)
        parameter.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step() or o.zero_grad())

    def peak(model):
        return max(peak_of(lambda: model(x).sum().backward()) for _ in range(3)) + resident_bytes(
            plain, {"x": x}
        )

    eager = peak(plain)
    wrapped = [rt.wrap(plain, budget, x, optimizer_in_backward=True) for budget in (int(1.01 * eager), "min")]
    same, least = once(lambda: [peak(each) for each in wrapped])
    report(f"MLP, hooks: eager {eager / MIB:.1f} MiB, ours {same / MIB:.1f}, least {least / MIB:.1f}")
    assert least <= same <= eager
