"""The default executor against per-block checkpointing on CUDA: `pytest benchmarks/test_torch_gpu.py`."""

import gc
from functools import partial

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import remat_opt.torch as rt
from benchmarks.torch_steps import checkpointed, interleaved_medians
from tests.support import torch_models

DEVICE = "cuda"
_LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "vocab_size": 8192}
SUBJECTS = {
    "gpt2": (partial(torch_models.gpt2, 12, 768, 12, 8192, batch=8, length=1024), "GPT2Block"),
    "llama": (partial(torch_models.llama, 12, batch=8, length=1024, **_LLAMA), "LlamaDecoderLayer"),
    "resnet": (
        partial(torch_models.resnet, (3, 4, 6, 3), (256, 512, 1024, 2048), 96, 224),
        "ResNetBottleNeckLayer",
    ),
}

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
    pytest.mark.usefixtures("cold_cache"),
]


def step(model, batch):
    with torch.autocast(DEVICE):
        result = model(**batch)
    result["loss"].backward()


def peak(model, batch):
    """Of a step, while no other model is on the device."""
    gc.collect()
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    step(model, batch)
    model.zero_grad()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("subject", SUBJECTS)
def test_step_time(subject, once, report):
    build, block = SUBJECTS[subject]
    model, batch = build()
    batch = {name: x.to(DEVICE) for name, x in batch.items()}
    rival = checkpointed(model, block)
    budget = peak(rival.to(DEVICE), batch)
    rival.cpu()
    eager = peak(model.to(DEVICE), batch)
    wrapped = rt.wrap(model, budget)
    first, *later = [peak(wrapped, batch) for _ in range(4)]
    models = {"eager": model, "checkpoint": rival.to(DEVICE), "ours": wrapped}
    seconds = once(lambda: interleaved_medians(models, batch, 21, step))
    added = {name: value / seconds["eager"] - 1 for name, value in seconds.items()}
    report(
        f"{subject} on {torch.cuda.get_device_name()}: eager peaks at {eager / 2**20:.0f} MiB, "
        f"{seconds['eager']:.3f} s a step"
    )
    report(
        f"  at {budget / 2**20:.0f} MiB checkpointing adds {added['checkpoint']:.1%}, we {added['ours']:.1%}"
    )
    report(f"  our first step peaks at {first / 2**20:.0f} MiB, and later ones at {max(later) / 2**20:.0f}")
    assert max(first, *later) <= budget
