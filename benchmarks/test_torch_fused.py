"""`compile=True` against Inductor at its own peaks, and against eager kernels at checkpointing's."""

import copy
import os
import subprocess
import sys
import time

import pytest

from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
import transformers

import remat_opt.torch as rt
from benchmarks.test_torch_language import DECODER, MIB, with_checkpointing
from benchmarks.torch_steps import inductor, interleaved_medians, warmed
from tests.support.torch_checks import gradients
from tests.support.torch_models import measured_peak, resident_bytes

pytestmark = pytest.mark.usefixtures("cold_cache")

STEPS = 41
# By `activation_memory_budget`: Inductor's peak in MiB on torch 2.14. Ours must meet it and the measured one.
SHARES = {1.0: 111, 0.5: 89, 0.2: 75}


def build():
    torch.manual_seed(0)
    tokens = torch.randint(512, (8, 256))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | {"vocab_size": 512}))
    return model.train(), {"input_ids": tokens, "labels": tokens.clone()}


FIRST_STEPS = """
import sys, time, transformers
from benchmarks.test_torch_language import *
depth, batch = int(sys.argv[1]), build("Llama")[1]
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | {"num_hidden_layers": depth}))
# 29 MiB at six layers, with room for the gradients and the input of each further one.
further = (depth - 6) * (sum(x.nbytes for x in model.model.layers[0].parameters()) + MIB // 2)
start = time.perf_counter()
settled(model.train(), resident_bytes(model, batch) + 29 * MIB + further, batch, compile=True)
print(time.perf_counter() - start)
"""


def test_the_wait_at_two_depths(once, report, tmp_path):
    """Each in a new process, with nothing compiled or measured before."""

    def wait(depth):
        caches = {x: str(tmp_path / f"{x}{depth}") for x in ("TORCHINDUCTOR_CACHE_DIR", "REMAT_OPT_CACHE")}
        return float(
            subprocess.check_output([sys.executable, "-c", FIRST_STEPS, str(depth)], env=os.environ | caches)
        )

    shallow, deep = once(lambda: [wait(6), wait(24)])
    report(f"The first three steps: {shallow:.0f} s at 6 layers, and {deep:.0f} s at 24")
    assert deep <= 2 * shallow


def test_against_inductor(once, report):
    model, batch = build()
    fixed = resident_bytes(model, batch)
    peers = {f"Inductor at {share}": inductor(warmed(model, batch), batch, share) for share in SHARES}
    peers["checkpointing"] = with_checkpointing(model)
    budgets = {name: measured_peak(peer, batch) for name, peer in peers.items()}
    for share, peak in SHARES.items():
        budgets[f"Inductor at {share}"] = min(budgets[f"Inductor at {share}"], fixed + peak * MIB)
    entries = {"eager": model, **peers}
    for name, budget in budgets.items():
        start = time.perf_counter()
        entries[f"compiled, {name}"] = warmed(rt.wrap(copy.deepcopy(model), budget, compile=True), batch)
        report(f"  three steps at the peak of {name}: {time.perf_counter() - start:.0f} s")
    entries["uncompiled"] = warmed(rt.wrap(copy.deepcopy(model), budgets["checkpointing"]), batch)
    peaks = {name: measured_peak(entry, batch) for name, entry in entries.items()}
    seconds = once(lambda: interleaved_medians(entries, batch, STEPS))
    for name, entry in entries.items():
        pairs = zip(gradients(entry), gradients(model), strict=True)
        error = max((a - b).abs().max().item() for a, b in pairs)
        ratio = seconds[name] / seconds["eager"]
        report(f"{name}: {(peaks[name] - fixed) / MIB:.1f} MiB, {ratio:.2f} of eager's time, {error:.0e}")
        assert error <= 1e-6
    for name, budget in budgets.items():
        assert peaks[f"compiled, {name}"] <= budget
        rival = seconds["uncompiled"] if name == "checkpointing" else 1.03 * seconds[name]
        assert seconds[f"compiled, {name}"] <= rival
