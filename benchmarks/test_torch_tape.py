"""The default executor on the CPU: against checkpointing, on changing lengths, and on many architectures."""

import random
import time
from functools import partial

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from torch.utils._python_dispatch import TorchDispatchMode

import remat_opt.torch as rt
from benchmarks.torch_steps import checkpointed, interleaved_medians, seconds_of
from tests.support import torch_models
from tests.support.architectures import ARCHITECTURES, check_against_eager
from tests.support.torch_models import measured_peak, resident_bytes, step

llama = partial(torch_models.llama, 6, hidden_size=128, intermediate_size=384, vocab_size=512)
SUBJECTS = {
    "gpt2": (partial(torch_models.gpt2, 6, 128, 4, 512, batch=8, length=256, dropout=0.0), "GPT2Block"),
    "llama": (partial(llama, batch=8, length=256), "LlamaDecoderLayer"),
    "wide llama": (
        partial(llama, batch=2, length=256, hidden_size=512, intermediate_size=1536),
        "LlamaDecoderLayer",
    ),
    "resnet": (
        partial(torch_models.resnet, (3, 4, 6, 3), (64, 128, 256, 512), 32, 128),
        "ResNetBottleNeckLayer",
    ),
    "unet": (partial(torch_models.unet, 16, 128), None),
}

pytestmark = pytest.mark.usefixtures("cold_cache")


@pytest.mark.parametrize("subject", SUBJECTS)
def test_step_time(subject, once, report):
    build, block = SUBJECTS[subject]
    model, batch = build()
    models = {"eager": model, "100%": rt.wrap(model, "100%"), "1TiB": rt.wrap(model, "1TiB")}
    if block is not None:
        models["checkpoint"] = checkpointed(model, block)
        models["ours"] = rt.wrap(model, measured_peak(models["checkpoint"], batch))
    seconds = once(lambda: interleaved_medians(models, batch))
    peaks = {name: measured_peak(each, batch) for name, each in models.items()}
    added = {name: value / seconds["eager"] - 1 for name, value in seconds.items()}
    report(f"{subject}: eager peaks at {peaks['eager'] / 2**20:.1f} MiB, {seconds['eager']:.3f} s a step")
    for name in ("100%", "1TiB"):
        report(f"  at {name}: time {added[name]:+.1%}, peak {peaks[name] / peaks['eager'] - 1:+.1%}")
    if block is not None:
        report(
            f"  at {peaks['checkpoint'] / 2**20:.1f} MiB checkpointing adds {added['checkpoint']:.1%} and we "
            f"add {added['ours']:.1%}: {added['ours'] / added['checkpoint']:.2f} of it"
        )
        assert peaks["ours"] <= peaks["checkpoint"]


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is not torch.ops.aten.detach.default  # autograd's own, for saving a tensor
        return func(*args, **(kwargs or {}))


def test_recording(once, report):
    """Forward passes of a model so small that its kernels take almost no time, with all the bookkeeping."""
    model, batch = torch_models.llama(12, batch=2, length=32)
    wrapped = rt.wrap(model, "80%")
    step(wrapped, batch)
    with Counting() as counting:
        model(**batch)
    models = {"eager": model, "ours": wrapped}
    seconds = once(lambda: interleaved_medians(models, batch, 201, lambda each, batch: each(**batch)))
    each = (seconds["ours"] - seconds["eager"]) / counting.count
    report(f"recording: {each * 1e6:.1f} µs for each of {counting.count} operations")
    assert wrapped.plan.overhead > 0


@pytest.mark.parametrize("kind", ["bytes", "share"])
def test_random_lengths(kind, once, report):
    """With nothing cached. The budget is half of the activations of the longest batch, or of each one."""
    model, longest = llama(batch=4, length=512, use_cache=True)
    fixed = resident_bytes(model, longest)
    budget = "50%" if kind == "share" else (fixed + measured_peak(model, longest)) // 2
    wrapped, lengths = rt.wrap(model, budget), random.Random(0).choices(range(64, 513), k=200)

    def train():
        for length in lengths:
            wrapped.zero_grad()
            step(wrapped, {name: tokens[:, :length].contiguous() for name, tokens in longest.items()})

    first, later = once(lambda: (seconds_of(train), seconds_of(train)))
    report(f"200 lengths, budget in {kind}: {first:.1f} s, then {later:.1f} s: {first / later:.2f} times")
    assert wrapped.plan.peak_ram <= wrapped.plan.budget


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, report):
    for library in {"torchvision", "timm", "diffusers"} & set(name.split()):
        pytest.importorskip(library)
    started = time.perf_counter()
    peaks, plan = check_against_eager(name)
    shares = ", ".join(f"{peak:.3f}" for peak in peaks)
    report(
        f"{name}: peaks {shares} of the budget, {plan.overhead:+.1%}, {time.perf_counter() - started:.0f} s"
    )


def test_wrapping_gpt2_124m(once, benchmark, report):
    model, batch = torch_models.gpt2(12, 768, 12, 50257, batch=1, length=1024)
    plan = once(lambda: rt.wrap(model, "50%", kwargs=batch)).plan
    report(f"wrapping GPT-2 124M at 50%: {benchmark.stats['max']:.1f} s, {plan.status}, {plan.overhead:.1%}")
    assert plan.peak_ram <= plan.budget
