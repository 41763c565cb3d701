"""Timing training steps against each other."""

import copy
import random
import time
from functools import partial
from statistics import median

import torch
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

from tests.support.torch_models import step


def checkpointed(model, block):
    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module).__name__ == block:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    return model


def warmed(model, batch):
    for _ in range(3):
        model.zero_grad()
        step(model, batch)
    return model


def inductor(model, batch, share):
    def backend(graph, inputs):  # a backend of its own for each share, or Dynamo would serve one graph to all
        with config.patch(activation_memory_budget=share):
            return torch._inductor.compile(graph, inputs)

    return warmed(torch.compile(copy.deepcopy(model), backend=backend), batch)


def seconds_of(call):
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def interleaved_medians(models, batch, steps=61, run=step):
    times = {name: [] for name in models}
    order = random.Random(0)  # a step's page faults depend on the step before it
    for _ in range(steps):
        for name, model in order.sample(list(models.items()), len(models)):
            model.zero_grad()
            times[name].append(seconds_of(partial(run, model, batch)))
    return {name: median(values) for name, values in times.items()}
