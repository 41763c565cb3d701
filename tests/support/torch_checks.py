"""Comparing a wrapped model with the plain one."""

import copy
import os
from pathlib import Path

import torch
from torch import nn

import remat_opt.torch as rt
from tests.support.torch_models import peak_of, resident_bytes

ROWS, WIDTH = 2048, 16


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def is_on_tape(wrapped):
    return "<forward ends>" in wrapped.graph.order


def files_in(folder):
    """With those that this process has open there, and that have no name."""
    opened = [os.path.realpath(path) for path in Path("/proc/self/fd").glob("*")]
    return [*folder.iterdir(), *(path for path in opened if path.startswith(str(folder)))]


def gradients(model):
    return [p.grad for p in model.parameters()]


class Stack(nn.Module):
    """Blocks of a linear layer, `action(model, hidden)` and a GELU. `depth` of them run."""

    def __init__(self, action=lambda model, hidden: hidden * model.scale, depth=8):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.action, self.depth, self.scale = action, depth, 1.5

    def forward(self, x):
        for layer in self.layers[: self.depth]:
            x = nn.functional.gelu(self.action(self, layer(x)))
        return x.square().mean()


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH)


def train_step(model, x):
    model(x).backward()


def step_peak(model, x, run=train_step):
    model.zero_grad()
    return peak_of(lambda: run(model, x)) + resident_bytes(model, {"x": x})


def bytes_for(share, model, x, run=train_step):
    """A budget in bytes, from eager's measured peak."""
    fixed = resident_bytes(model, {"x": x})
    return fixed + int(share * (step_peak(copy.deepcopy(model), x, run) - fixed))


def assert_like_eager(wrapped, model, run, *, steps=1, rtol=0, atol=0):
    """From one seed, both give the same results, gradients, buffers and random state. Returns `wrapped`.

    Each step is `run(model)`. It takes three to reach both the first recording and a known step.
    """
    results = [[], []]
    for each, found in zip((wrapped, model), results, strict=True):
        torch.manual_seed(1)
        for _ in range(steps):
            each.zero_grad()
            result = run(each)
            state = [x if x is None else x.clone() for x in (*gradients(each), *each.buffers())]
            found.append([result, state, torch.get_rng_state()])
    torch.testing.assert_close(*results, rtol=rtol, atol=atol, equal_nan=True)
    return wrapped


def compare(model, budget, script, **options):
    """`assert_like_eager` for a wrapped copy and a plain one."""
    return assert_like_eager(rt.wrap(copy.deepcopy(model), budget, **options), copy.deepcopy(model), script)


def steps(count=3, run=train_step):
    def script(model):
        for _ in range(count):
            model.zero_grad()
            run(model, batch())

    return script
