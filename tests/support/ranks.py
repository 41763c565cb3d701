"""Training a tiny Llama on rows of different lengths, alone or as one of two processes."""

import os
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

import remat_opt as ro
import remat_opt.torch as rt
from tests.support.torch_checks import is_on_tape
from tests.support.torch_models import peak_of

QUICK = {"time_limit": 0.3, "gap": 0.05}
RANKS, VOCABULARY = 2, 128


def tiny_llama(layers=3, width=32):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=2,
        vocab_size=VOCABULARY,
    )
    return transformers.LlamaForCausalLM(config)


def recomputes(wrapped):
    return is_on_tape(wrapped) and wrapped.plan.overhead > 0


def weights(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for p in model.parameters()]


def _padded(rows):
    tokens = [row["input_ids"] for row in rows]
    labels = pad_sequence(tokens, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def trainer_for(model, folder, **arguments):
    """Four updates from two batches each, with an evaluation and a checkpoint after every second one."""
    generator = torch.Generator().manual_seed(0)
    rows = [
        {"input_ids": torch.randint(VOCABULARY, (length,), generator=generator), "source": "unused"}
        for length in range(40, 104)
    ]
    defaults = {
        "use_cpu": True,
        "bf16": True,
        "max_steps": 4,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **defaults | arguments),
        data_collator=_padded,
        train_dataset=rows,
        eval_dataset=rows[::8],
    )


def _replicated(model, events):
    def reduce(group, bucket):
        events.append("communication")
        return allreduce_hook(group, bucket)

    parallel = DistributedDataParallel(model, bucket_cap_mb=0.02)
    parallel.register_comm_hook(None, reduce)
    return parallel


def _sharded(model, events=None):
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _noting_reduce_scatter(events):
    names = [
        name for name in ("reduce_scatter_single", "reduce_scatter_tensor") if hasattr(distributed, name)
    ]
    original = getattr(distributed, names[0])

    def reduce_scatter(*args, **kwargs):
        events.append("communication")
        return original(*args, **kwargs)

    return mock.patch.multiple(distributed, **dict.fromkeys(names, reduce_scatter))


def _update(model, batches):
    for tokens in batches:
        is_last = tokens is batches[-1]
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(is_last)
        with model.no_sync() if hasattr(model, "no_sync") and not is_last else nullcontext():
            model(input_ids=tokens, labels=tokens).loss.backward()


def _loop(parallel, placement, budget, sizes=(), updates=((96, 96), (96, 80), (96, 96))):
    """`placement` says where `parallel` is applied: "inside" the wrapper, "outside" it, or "alone"."""
    model, events, wrapped = tiny_llama(*sizes), [], None

    def note_gradient(module, args, output):
        output.register_hook(lambda _: events.append("first layer"))

    model.model.layers[0].input_layernorm.register_forward_hook(note_gradient)
    if placement == "outside":
        model = wrapped = rt.wrap(model, budget, **QUICK)
    model = parallel(model, events)
    if placement == "inside":
        model = wrapped = rt.wrap(model, budget, **QUICK)
    optimizer, rank = torch.optim.SGD(model.parameters(), lr=0.1), distributed.get_rank()
    local = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    resident, peaks, recomputed = sum(x.nbytes for x in (*local, *model.buffers())), [], []
    buckets = sum(x.nbytes for x in local) if parallel is _replicated else 0
    torch.manual_seed(rank)
    for lengths in updates:
        batches = [torch.randint(VOCABULARY, (8, length - 9 * rank)) for length in lengths]
        events.clear()
        # DDP replaces its buckets in the second update, where the profiler sees only the new ones.
        held = resident + batches[0].nbytes + buckets * (len(peaks) != 1)
        with _noting_reduce_scatter(events):
            peaks.append(held + peak_of(partial(_update, model, batches)))
        recomputed.append(wrapped is not None and recomputes(wrapped))
        optimizer.step()
        optimizer.zero_grad()
    return {"weights": weights(model), "peaks": peaks, "recomputed": all(recomputed), "events": events}


def _loops(parallel):
    alone = _loop(parallel, "alone", None)
    budget = int(0.6 * max(alone["peaks"]))
    return {"alone": alone, "budget": budget} | {x: _loop(parallel, x, budget) for x in ("inside", "outside")}


def _deep(folder):
    """Its whole gradients outweigh all that FSDP holds for the units in flight."""
    budget = 30_000_000
    return {"budget": budget} | _loop(_sharded, "inside", budget, (16, 96), [(32, 32)])


def _trainers(folder, *, is_sharded):
    results = {}
    for name, model in {"alone": tiny_llama(), "wrapped": rt.wrap(tiny_llama(), "60%", **QUICK)}.items():
        if is_sharded:  # Accelerate shards only on an accelerator, and here would add DDP
            _sharded(model)._is_accelerate_prepared = True
        trainer = trainer_for(model, folder / name, save_strategy="no" if is_sharded else "steps")
        trainer.train()
        results[name] = weights(model)
    return results | {"recomputed": recomputes(model), "kind": type(trainer.model_wrapped).__name__}


CASES = {
    "ddp": lambda _: _loops(_replicated),
    "fsdp": lambda _: _loops(_sharded),
    "fsdp-deep": _deep,
    "trainer-ddp": partial(_trainers, is_sharded=False),
    "trainer-fsdp": partial(_trainers, is_sharded=True),
}


def _run_rank(folder, rank):
    torch.set_num_threads(1)
    warnings.simplefilter("error", ro.BudgetWarning)
    store = distributed.FileStore(str(folder / "store"), RANKS)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    for name, case in CASES.items():
        torch.save(case(folder / name), folder / f"{name}-{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


def run_ranks(folder, timeout):
    """Each rank leaves `<case>-<rank>.pt` in `folder`. Returns their exit statuses and their output."""
    shared = {
        "WORLD_SIZE": str(RANKS),
        "LOCAL_WORLD_SIZE": str(RANKS),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    log, deadline, processes = folder / "output.txt", time.monotonic() + timeout, []
    with log.open("a") as output, ExitStack() as stack:
        for rank in range(RANKS):
            environment = os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            command, root = [sys.executable, "-m", __name__, str(folder)], Path(__file__).parents[2]
            process = subprocess.Popen(command, cwd=root, env=environment, stdout=output, stderr=output)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        while time.monotonic() < deadline and {x.poll() for x in processes} in ({None}, {None, 0}):
            time.sleep(0.1)
    return [process.returncode for process in processes], log.read_text()


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]), int(os.environ["RANK"]))
