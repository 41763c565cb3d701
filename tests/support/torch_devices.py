"""Running one test on the CPU, which imitates a GPU's fault, and on a GPU where there is one."""

import copy
import gc

import pytest
import torch
from torch import nn

import remat_opt.torch as rt
from tests.support.torch_checks import assert_identical, gradients
from tests.support.torch_models import peak_of, resident_bytes

QUICK = {"time_limit": 1, "gap": 0.05}
WIDTH = 32

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def rows(device, width=WIDTH):
    """On a GPU, enough of them to outweigh the allocator's padding and cuBLAS's workspaces."""
    return torch.randn(512 if device == "cpu" else 2**18, width, device=device)


class Layers(nn.Module):
    """Blocks of a linear layer, `action(block, hidden)` and a sine. Each has a buffer `shift`."""

    def __init__(self, action=lambda block, hidden: hidden, depth=8):
        super().__init__()
        self.action, self.blocks = action, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        for block in self.blocks:
            block.register_buffer("shift", torch.linspace(-1, 1, WIDTH * WIDTH).view(WIDTH, WIDTH))

    def forward(self, x):
        for block in self.blocks:
            x = self.action(block, block(x)).sin()
        return x.sum()


def plain_step(model, x, number):
    model(x).backward()


def like_eager(model, device, budget="50%", step=plain_step, steps=4, **options):
    """Compare every step's gradients and buffers, and then the next random number. Returns the wrapper."""
    wrapped, results = rt.wrap(copy.deepcopy(model).to(device), budget, **QUICK | options), []
    for each in (wrapped, copy.deepcopy(model).to(device)):
        torch.manual_seed(1)
        results.append([])
        for number in range(steps):
            each.zero_grad()
            step(each, rows(device), number)
            results[-1].append(copy.deepcopy([gradients(each), [*each.buffers()]]))
        results[-1].append(torch.rand(1, device=device))
    assert_identical(*results)
    return wrapped


def reruns(wrapped):
    """The operations that the plan runs again."""
    computed = [node for action, node in wrapped.plan.schedule if action == "compute"]
    return {node for node in computed if computed.count(node) > 1}


def true_peak(model, x, step=plain_step):
    """By the device's own allocator, with the parameters and the input."""
    model.zero_grad()
    if x.is_cpu:
        return peak_of(lambda: step(model, x, 0)) + resident_bytes(model, {"x": x})
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    others = torch.cuda.memory_allocated() - resident_bytes(model, {"x": x})
    return highest_allocation(lambda: step(model, x, 0)) - others


def highest_allocation(call):
    """On a GPU. A first step resets the statistic as it measures, so this reads it before each reset."""
    peaks, reset = [], torch.accelerator.reset_peak_memory_stats

    def noting(*args):
        peaks.append(torch.cuda.max_memory_allocated())
        reset(*args)

    torch.cuda.reset_peak_memory_stats()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.accelerator, "reset_peak_memory_stats", noting)
        call()
    return max([*peaks, torch.cuda.max_memory_allocated()])
