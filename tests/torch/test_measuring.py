"""A call's measured peak is its own, whatever the garbage collector has left to free."""

import gc

import pytest

from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch

from remat_opt.torch.measuring import Meter
from tests.support.torch_models import peak_of

CPU, MIB = torch.device("cpu"), 2**20

METERS = {
    "kernel": lambda run: Meter(CPU).measure("a kernel", lambda: run, lambda _: None).peak,
    "compiled segment": lambda run: Meter(CPU).peak(run),
    "the tests' own": peak_of,
}


@pytest.mark.parametrize("name", METERS)
def test_older_garbage_does_not_lower_a_peak(name):
    with torch.profiler.profile(profile_memory=True):  # so that the allocator reports its release
        older = [torch.zeros(MIB, dtype=torch.uint8)]

    def run():
        if older:
            cycle = [older.pop()]
            cycle.append(cycle)
            del cycle
        _enough_for_a_collection = [[] for _ in range(200_000)]
        return torch.zeros(MIB, dtype=torch.uint8)

    assert METERS[name](run) == MIB


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_call_that_fails_leaves_the_collector_as_it_was(is_enabled):
    gc.enable() if is_enabled else gc.disable()
    try:
        with pytest.raises(ZeroDivisionError):
            Meter(CPU).peak(lambda: 1 / 0)
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
