"""`wrap` against per-block checkpointing on CUDA: `pytest benchmarks/test_torch_gpu.py`.

The models have their published shapes and random weights. Times are medians of interleaved steps.
"""

import copy
import gc
import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import remat_opt.torch as rt
from benchmarks.torch_steps import checkpointed, interleaved_medians
from tests.support.torch_devices import highest_allocation, needs_gpu

DEVICE, GIB, STEPS = "cuda", 2**30, 11
KERNELS_SET_THE_PACE = 0.9  # where they take this share of eager's step

pytestmark = [needs_gpu, pytest.mark.usefixtures("cold_cache")]


def language_model(config, batch, length, *, has_lora=False, dtype=torch.bfloat16):
    config.use_cache = False
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    tokens = torch.randint(config.vocab_size, (batch, length), device=DEVICE)
    return model.train(), {"input_ids": tokens, "labels": tokens}


def decoder(kind, layers, width, inner, heads, key_heads, vocabulary, *, is_tied=True):
    sizes = {"hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return kind(num_hidden_layers=layers, tie_word_embeddings=is_tied, **sizes, **attention)


def classifier(config, batch):
    model = transformers.AutoModelForImageClassification.from_config(config).to(DEVICE).train()
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return model, {"pixel_values": images.to(DEVICE), "labels": labels.to(DEVICE)}


def llama_1b():
    return language_model(decoder(transformers.LlamaConfig, 16, 2048, 8192, 32, 8, 128_256), 4, 2048)


def qwen_with_lora():
    config = decoder(transformers.Qwen2Config, 24, 896, 4864, 14, 2, 151_936)
    return language_model(config, 2, 1024, has_lora=True)


SUBJECTS = {
    "ViT-B": (lambda: classifier(transformers.ViTConfig(num_labels=1000), 128), "ViTLayer"),
    "GPT-2": (lambda: language_model(transformers.GPT2Config(), 8, 1024, dtype=torch.float32), "GPT2Block"),
    "ResNet-50": (
        lambda: classifier(transformers.ResNetConfig(num_labels=1000), 256),
        "ResNetBottleNeckLayer",
    ),
    "Qwen2.5-0.5B with LoRA": (qwen_with_lora, "Qwen2DecoderLayer"),
    "Llama-3.2-1B": (llama_1b, "LlamaDecoderLayer"),
}


def step(model, batch):
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(**batch)["loss"]
    loss.backward()


def peak(model, batch):
    """Of a step, while no other model is on the device."""
    gc.collect()
    model.zero_grad()
    found = highest_allocation(lambda: step(model, batch))
    model.zero_grad()
    return found


def race(model, batch, block, once, report, budget=None):
    """Returns the seconds of each model, and the plan. The budget is by default checkpointing's peak."""
    rival = checkpointed(model.cpu(), block)
    theirs = peak(rival.to(DEVICE), batch)
    rival.cpu()
    eager, budget = peak(model.to(DEVICE), batch), budget or theirs
    wrapped = rt.wrap(model, budget)
    ours = max(peak(wrapped, batch) for _ in range(4))
    models = {"eager": model, "checkpointing": rival.to(DEVICE), "wrap": wrapped}
    seconds = once(lambda: interleaved_medians(models, batch, STEPS, step))
    report(f"On {torch.cuda.get_device_name()} with torch {torch.__version__}, {block}:")
    for (name, value), size in zip(seconds.items(), (eager, theirs, ours), strict=True):
        report(f"  {name}: {1000 * value:.1f} ms in {size / GIB:.1f} GiB")
    report(f"  predicted: {1000 * wrapped.plan.cost:.1f} ms, {wrapped.plan.overhead:.1%} over eager")
    assert ours <= budget
    return seconds, wrapped.plan


@pytest.mark.parametrize("subject", SUBJECTS)
def test_step_time(subject, once, report):
    build, block = SUBJECTS[subject]
    seconds, plan = race(*build(), block, once, report)
    assert seconds["wrap"] < seconds["checkpointing"]
    if plan.base_cost >= KERNELS_SET_THE_PACE * seconds["eager"]:
        assert seconds["wrap"] == pytest.approx(plan.cost, rel=0.15)


def test_llama_8b_with_lora_in_24_gib(once, report):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(24 * GIB / torch.cuda.mem_get_info()[1])
    try:
        config = decoder(transformers.LlamaConfig, 32, 4096, 14336, 32, 8, 128_256, is_tied=False)
        model, batch = language_model(config, 1, 8192, has_lora=True)
        wrapped = rt.wrap(model, "auto")
        highest = max(peak(wrapped, batch) for _ in range(3))
        seconds = once(lambda: interleaved_medians({"wrap": wrapped}, batch, 3, step))["wrap"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    report(f'Llama-3.1-8B with LoRA and "auto": {seconds:.2f} s in {highest / GIB:.1f} GiB')
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_compiled_llama_1b_against_liger(checkpoints, once, report):
    """Liger patches that one model here, and `wrap` gets its peak."""
    liger = pytest.importorskip("liger_kernel.transformers")
    model, batch = llama_1b()
    rival = copy.deepcopy(model.cpu())
    with pytest.MonkeyPatch.context() as patch:
        module = sys.modules[type(model).__module__]
        patch.setattr(module, "apply_rotary_pos_emb", rotary := module.apply_rotary_pos_emb)
        for name in ("LlamaRMSNorm", "LlamaMLP"):
            patch.setattr(module, name, getattr(module, name))
        liger.apply_liger_kernel_to_llama(model=rival)
        kernels = {False: rotary, True: module.apply_rotary_pos_emb}
        if checkpoints:
            rival.gradient_checkpointing_enable({"use_reentrant": False})

        def own_step(each, batch):
            module.apply_rotary_pos_emb = kernels[each is rival]
            step(each, batch)

        budget = peak(rival.to(DEVICE), batch)
        rival.cpu()
        module.apply_rotary_pos_emb = rotary
        wrapped = rt.wrap(model.to(DEVICE), budget, compile=True)
        ours = max(peak(wrapped, batch) for _ in range(4))
        models = {"Liger": rival.to(DEVICE), "wrap": wrapped}
        seconds = once(lambda: interleaved_medians(models, batch, STEPS, own_step))
    times = ", ".join(f"{name} {1000 * value:.1f} ms" for name, value in seconds.items())
    report(f"Llama-3.2-1B in {budget / GIB:.1f} GiB: {times}")
    assert ours <= budget
    assert seconds["wrap"] < seconds["Liger"]


def test_llama_1b_over_liger_in_8_gib(once, report):
    """It comes last, since Liger patches the model's module for the whole process."""
    pytest.importorskip("liger_kernel.transformers").apply_liger_kernel_to_llama()
    seconds, _ = race(*llama_1b(), "LlamaDecoderLayer", once, report, budget=8 * GIB)
    assert seconds["wrap"] < seconds["checkpointing"]
