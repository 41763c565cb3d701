"""Python's share of a step, on a Llama too small for its kernels to matter. On a GPU it can set the pace."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import remat_opt.torch as rt
from benchmarks.torch_steps import checkpointed, interleaved_medians, warmed
from tests.support import torch_models
from tests.support.torch_models import measured_peak

pytestmark = pytest.mark.usefixtures("cold_cache")


def tiny_llama(has_lora):
    torch.manual_seed(0)
    model, batch = torch_models.llama(16, batch=1, length=32, hidden_size=16, intermediate_size=48)
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).train()
    return model, batch


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("has_lora", [False, True], ids=["plain", "lora"])
def test_pythons_share(has_lora, once, report):
    model, batch = tiny_llama(has_lora)
    rival = checkpointed(model, "LlamaDecoderLayer")
    budget = measured_peak(rival, batch)
    models = {
        "eager": model,
        "checkpointing": rival,
        "at its peak": rt.wrap(model, budget),
        "60%": rt.wrap(model, "60%"),
        "60% with paging": rt.wrap(model, "60%", channels=2),
        "fits": rt.wrap(model, "1GiB"),
    }
    for each in models.values():
        warmed(each, batch)
    seconds = once(lambda: interleaved_medians(models, batch, 201))
    pages = sum(action == "page_out" for action, _ in models["60% with paging"].plan.schedule)
    ratios = {
        "at its peak, over checkpointing": (seconds["at its peak"] / seconds["checkpointing"], 0.85),
        f"paging {pages} tensors, over recomputing": (seconds["60% with paging"] / seconds["60%"], 1.5),
        "a step that fits, over eager": (seconds["fits"] / seconds["eager"], 1.2),
    }
    report(f"{'With LoRA' if has_lora else 'Plain'}: eager takes {1000 * seconds['eager']:.1f} ms")
    report("  " + ", ".join(f"{name} {value / seconds['eager']:.2f}" for name, value in seconds.items()))
    for name, (ratio, target) in ratios.items():
        report(f"  {name}: {ratio:.2f} (target {target})")
    assert measured_peak(models["at its peak"], batch) <= budget
    assert all(ratio <= target for ratio, target in ratios.values())
