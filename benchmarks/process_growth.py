"""`python -m benchmarks.process_growth NAME MiB` trains, and prints how much its process grew."""

import json
import sys
import time

import torch

import remat_opt.torch as rt


def resident_mib(key):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(key)) / 1024


class Unrolled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.GRUCell(8, 64)

    def forward(self, x):
        state = None
        for row in x:
            state = self.cell(row, state)
        return {"loss": state.square().mean()}


def subject(name):
    """A way to build it, and one to build a tiny twin, which loads the libraries' code beforehand."""
    if name == "unroll":
        return (
            lambda length=length: (Unrolled(), {"x": torch.randn(length, 32, 8)}) for length in (2000, 60)
        )
    from tests.support import torch_models

    if name == "transformer":
        sizes = {"hidden_size": 384, "intermediate_size": 1024, "vocab_size": 1024}
        return lambda: torch_models.llama(8, 8, 512, **sizes), torch_models.llama
    return lambda: torch_models.resnet((3, 4, 6, 3), (128, 256, 512, 1024), 24, 224), torch_models.resnet


def train(model, batch, count):
    optimizer, seconds = torch.optim.AdamW(model.parameters()), []
    for _ in range(count):
        started = time.perf_counter()
        model(**batch)["loss"].backward()
        optimizer.step(), optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return seconds


def main(name, budget):
    build, build_twin = subject(name)
    train(*build_twin(), 1)
    before = resident_mib("VmRSS")
    model, batch = build()
    seconds = train(rt.wrap(model, f"{budget}MiB") if budget != "0" else model, batch, 5)
    print(json.dumps({"grown": resident_mib("VmHWM") - before, "seconds": min(seconds[2:])}))


if __name__ == "__main__":
    main(*sys.argv[1:])
