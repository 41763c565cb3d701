"""The traced executor on the CPU: against per-block checkpointing and `activation_memory_budget`."""

import copy
from functools import partial

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch._functorch import config

import remat_opt as ro
import remat_opt.torch as rt
from benchmarks.torch_steps import checkpointed, interleaved_medians
from tests.support import torch_models
from tests.support.torch_models import measured_peak, step

SUBJECTS = {
    "gpt2": (partial(torch_models.gpt2, 6, 128, 4, 512, batch=4, length=256, dropout=0.0), "GPT2Block"),
    "resnet": (
        partial(torch_models.resnet, (3, 4, 6, 3), (64, 128, 256, 512), 16, 128),
        "ResNetBottleNeckLayer",
    ),
}


pytestmark = pytest.mark.usefixtures("cold_cache")


def batch_norm_on_copies(norm, x):
    """PyTorch's partitioner fails when it reruns a batch norm that updates its statistics."""
    statistics = norm.running_mean.clone(), norm.running_var.clone()
    return torch.nn.functional.batch_norm(x, *statistics, norm.weight, norm.bias, training=True)


def partitioned(model, batch, share):
    """PyTorch's own partitioner, on the same kernels as everything else here."""
    from functorch.compile import min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    def run(graph, _):
        graph.graph.set_codegen(torch.fx.graph._BoxedCodeGen())  # or its saved tensors would stay to the end
        graph.recompile()
        boxed = lambda arguments: graph.forward(arguments)  # noqa: E731
        boxed._boxed_call = True
        return boxed

    def partition(*args, **kwargs):
        with config.patch(activation_memory_budget=share):  # here, since a later call may compile again
            return min_cut_rematerialization_partition(*args, **kwargs)

    backend = aot_autograd(fw_compiler=run, partition_fn=partition)
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.forward = partial(batch_norm_on_copies, module)
    compiled = torch.compile(model, backend=backend, dynamic=False)
    for _ in range(2):
        step(compiled, batch)
    return compiled


@pytest.mark.parametrize("subject", SUBJECTS)
def test_against_peers(subject, once, report):
    build, block = SUBJECTS[subject]
    model, batch = build()
    torch.compiler.reset()
    step(model, batch)  # the first call changes the model, which would use up Dynamo's recompilations
    peers = {"checkpoint": checkpointed(model, block)}
    peers |= {f"budget {share}": partitioned(model, batch, share) for share in (0.5, 0.3, 0.1)}
    peaks = {name: measured_peak(peer, batch) for name, peer in peers.items()}
    graph = rt.trace(model, kwargs=batch)
    plans = {name: ro.solve(graph, peak, gap=0.001, time_limit=10) for name, peak in peaks.items()}
    ours = {f"ours at {name}": rt.wrap(model, kwargs=batch, plan=plan) for name, plan in plans.items()}
    seconds = once(lambda: interleaved_medians({"eager": model, **peers, **ours}, batch))
    added = {name: value / seconds["eager"] - 1 for name, value in seconds.items()}
    report(
        f"{subject}: eager peaks at {measured_peak(model, batch) / 2**20:.1f} MiB, "
        f"{seconds['eager']:.3f} s a step"
    )
    for name, peak in peaks.items():
        report(f"  {name}, {peak / 2**20:.1f} MiB: {added[name]:+.1%}, ours {added[f'ours at {name}']:+.1%}")
        assert measured_peak(ours[f"ours at {name}"], batch) <= peak
    least = ro.min_memory(graph, max_overhead=0.5, gap=0.02, time_limit=10)
    lowest = measured_peak(rt.wrap(model, kwargs=batch, plan=least.plan), batch)
    report(f"  our lowest peak: {lowest / 2**20:.1f} MiB")
    assert lowest <= min(peaks.values())


def test_planning_llama_7b(once, benchmark, report):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False))
        tokens = torch.zeros(1, 4096, dtype=torch.long)
    plan = once(lambda: ro.solve(rt.trace(model, kwargs={"input_ids": tokens, "labels": tokens}), "70%"))
    report(f"Llama-7B at 70%: {benchmark.stats['max']:.1f} s, {plan.status}, {plan.overhead:.1%}")
    assert plan.schedule is not None
