"""Paged weights, gradients and optimizer state: the process's memory, the bytes moved, and a GPU's time."""

import gc
import json
import subprocess
import sys
from functools import partial
from statistics import median

import pytest

from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
import transformers

import remat_opt as ro
import remat_opt.torch as rt
from benchmarks.torch_steps import seconds_of
from remat_opt.torch.state.pool import Pool
from tests.support.torch_devices import highest_allocation, needs_gpu

MIB, GIB = 2**20, 2**30


def llama(width, **sizes):
    torch.manual_seed(0)
    defaults = {"vocab_size": 1024, "intermediate_size": 2 * width, "num_hidden_layers": 16}
    config = {
        "hidden_size": width,
        "num_attention_heads": width // 64,
        "use_cache": False,
        **defaults,
        **sizes,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))


TRAINER = """
import hashlib, json, pathlib, sys
from benchmarks.test_torch_state import *
def size(key): return 1024 * next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith(key))
def run(width, budget, folder, checkpoint=None):
    before, model = size("VmRSS"), llama(width)
    model = rt.wrap(model, budget) if budget else model
    open("/proc/self/clear_refs", "w").write("5")  # the model is built whole
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(1024, (64, 64))]
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=6, save_steps=3,
        max_grad_norm=0.1, use_cpu=True,
    )
    metrics = transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint).metrics
    files = [x for x in pathlib.Path(folder, "checkpoint-6").iterdir() if x.name != "training_args.bin"]
    digests = {x.name: hashlib.file_digest(x.open("rb"), "md5").hexdigest() for x in files}
    return size("VmHWM") - before, metrics["train_runtime"], digests
budget, folder, checkpoint = json.loads(sys.argv[1])
run(64, budget and "50%", folder + "-small")  # so that every library is loaded
print(json.dumps(run(768, budget, folder, checkpoint)))
"""


def test_trainer_in_a_fifth_of_its_memory(once, report, tmp_path):
    """Each run is a new process. The budget is a sixth of the plain run's growth, and ours may be a fifth."""

    def run(budget, name, checkpoint=None):
        arguments = json.dumps([budget, str(tmp_path / name), checkpoint and str(tmp_path / checkpoint)])
        return json.loads(
            subprocess.check_output([sys.executable, "-c", TRAINER, arguments]).splitlines()[-1]
        )

    plain, plain_seconds, files = run(None, "plain")
    ours, seconds, our_files = once(lambda: run(plain // 6, "ours"))
    resumed, _, resumed_files = run(plain // 6, "resumed", "ours/checkpoint-3")
    report(
        f"The process grows by {plain / MIB:.0f} MiB plain, by {ours / MIB:.0f} paged, and by "
        f"{resumed / MIB:.0f} resumed. Paged, it takes {seconds / plain_seconds:.2f} of the time"
    )
    assert our_files == files == resumed_files
    assert max(ours, resumed) <= plain / 5


def update(model, optimizer, tokens, batches):
    for _ in range(batches):
        model(input_ids=tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


def graph_of(uses, older):
    """A step's uses of pages, each with the room that it lacked. Those that are `older` are stored."""
    most = max(room for *_, room in uses)
    latest = {page: f"page {i}" for i, page in enumerate(older) if any(page in x for x, *_ in uses)}
    nodes, edges = [ro.Node(name, 0, page.size, stored=True) for page, name in latest.items()], []
    for i, (pages, written, room) in enumerate(uses):
        made = [x for x in pages if x in written or x not in latest]
        twice = sum(x.size for x in made if x in latest and x not in older)  # only a stored one has no copy
        nodes.append(
            ro.Node(
                use := f"use {i}", 1e-6, 0, workspace=max(0, int(most - room) - twice), recomputable=False
            )
        )
        edges += [(latest[x], use) for x in pages if x in latest]
        for j, page in enumerate(made):
            updated = latest[page] if page in older else None
            nodes.append(ro.Node(f"{use}.{j}", 0, page.size, produced_by=use, updates=updated))
            latest[page] = nodes[-1].id
    return ro.Graph(nodes, edges, seconds_per_cost=1), int(most)


@pytest.mark.parametrize("batches", [1, 4])
def test_bytes_moved_against_the_plan(batches, once, report, monkeypatch):
    """The plan is the solver's, for the calls that a step made and the room that each of them had."""
    tokens, uses, moved, usual = torch.randint(1024, (2, 32)), [], [], Pool.use

    def noting(pool, pages, written=(), result=0):
        if not uses or uses[-1] != (pages, written, pool.limit - result):
            uses.append((pages, written, pool.limit - result))
        usual(pool, pages, written, result)

    for share in (0.1, 0.2, 0.4, 0.6, 0.8, 1.3):
        model = llama(256, num_hidden_layers=8)
        wrapped = rt.wrap(model, int(share * 4 * sum(x.nbytes for x in model.parameters())) + 4 * MIB)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(8):
            update(wrapped, optimizer, tokens, batches)
        if (pool := wrapped._remat_opt.runner.tape.paging.pool) is None:
            report(f"{share:.0%} of the state, {batches} to a step: nothing is paged")
            assert all(type(x) is torch.nn.Parameter for x in model.parameters())
            moved.append(0)
            continue
        older, before = [x for x in pool.pages if x.storage is not None], pool.bytes_read + pool.bytes_written
        with monkeypatch.context() as patch:
            patch.setattr(Pool, "use", noting)
            update(wrapped, optimizer, tokens, batches)
        moved.append(pool.bytes_read + pool.bytes_written - before)
        plan = ro.solve(*graph_of(uses, older), storage="pcie", gap=0.01, time_limit=30)
        planned, gap = plan.bytes_read + plan.bytes_written, plan.gap
        report(
            f"{share:.0%} of the state, {batches} to a step: {moved[-1] / MIB:.0f} MiB moved, "
            f"{planned / MIB:.0f} planned with a gap of {gap:.1%}, a ratio of {moved[-1] / planned:.2f}"
        )
        moved[-1], uses[:] = (moved[-1], planned), []
    once(lambda: None)
    assert moved.pop() == 0
    assert moved == sorted(moved, reverse=True)
    assert all(0.9 <= ours / planned <= 1.1 for ours, planned in moved)


LARGE = {"vocab_size": 128256, "num_key_value_heads": 8, "head_dim": 128}
LLAMA_3B = partial(
    llama,
    3072,
    **LARGE,
    intermediate_size=8192,
    num_hidden_layers=28,
    num_attention_heads=24,
    tie_word_embeddings=True,
)
LLAMA_8B = partial(
    llama, 4096, **LARGE, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32
)


def timed_on_the_gpu(model, batches, shape=(4, 2048)):
    """The median seconds of a step, and its peak."""
    tokens = torch.randint(128256, shape, device="cuda")
    step = partial(update, model, torch.optim.AdamW(model.parameters(), fused=True), tokens, batches)
    for _ in range(4):
        step()
    return median(seconds_of(step) for _ in range(3)), highest_allocation(step)


def offloaded_by_fsdp(model, folder):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "cpu:gloo,cuda:nccl", f"file://{folder}/group", rank=0, world_size=1
        )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for part in (*model.model.layers, model):
        fully_shard(part, offload_policy=CPUOffloadPolicy())
    return model


@needs_gpu
@pytest.mark.parametrize("batches", [1, 4])
def test_three_billion_weights_in_6_gib(batches, once, report, tmp_path):
    """The resident run has the 25 GiB in which checkpointing with a fused loss trains."""
    ways = {
        "resident": lambda x: rt.wrap(x, "26GiB", device="cuda", page_state=False),
        "paged": lambda x: rt.wrap(x, "6GiB", device="cuda"),
        "FSDP2": partial(offloaded_by_fsdp, folder=tmp_path),
    }
    seconds, peaks = {}, {}
    for name, prepare in once(ways.items):
        gc.collect()
        seconds[name], peaks[name] = timed_on_the_gpu(prepare(LLAMA_3B().bfloat16()), batches)
        report(f"{name}, {batches} to a step: {seconds[name]:.2f} s in {peaks[name] / GIB:.1f} GiB")
    assert peaks["paged"] <= 6 * GIB
    assert seconds["paged"] < seconds["FSDP2"]
    assert batches == 1 or seconds["paged"] <= 1.5 * seconds["resident"]


@needs_gpu
def test_eight_billion_weights_in_16_gib(once, report):
    seconds, peak = once(lambda: timed_on_the_gpu(rt.wrap(LLAMA_8B().bfloat16(), "16GiB", device="cuda"), 1))
    report(f"Llama-8B: {seconds:.2f} s in {peak / GIB:.1f} GiB")
    assert peak <= 16 * GIB
