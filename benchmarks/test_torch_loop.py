"""A budget over a whole loop: libraries' own recipes, the RAM of the process, and a very long step."""

import json
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from statistics import median

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.optim.optimizer import register_optimizer_step_post_hook

import remat_opt.torch as rt
from tests.support import recipes

pytestmark = pytest.mark.usefixtures("cold_cache")


@pytest.mark.filterwarnings("error::remat_opt.BudgetWarning")
@pytest.mark.parametrize("name", recipes.RECIPES)
def test_recipe(name, tmp_path, report):
    for library in recipes.RECIPES[name][1].split():
        pytest.importorskip(library)
    plain, budget, peak = (x / 2**20 for x in recipes.check_recipe(name, tmp_path))
    report(f"{name}: plain {plain:.1f} MiB, and the same weights in {peak:.1f} of {budget:.1f}")


def test_sft_with_half_as_much_again(tmp_path, report):
    """Three rounds of each, in turn. A round's figure is the median of its steps after the third."""
    pytest.importorskip("trl")
    recipe = partial(recipes.trl_recipe, "SFT", False, build=partial(recipes.decoder, 8, 128), length=250)
    _, own, peak = recipes.measured(recipe, lambda model: model, tmp_path)
    budget, seconds = int(1.5 * (own + peak)), {"TRL": [], "ours": []}
    for _ in range(3):
        for name, wrap in (("TRL", lambda model: model), ("ours", partial(rt.wrap, budget=budget))):
            (_, train), ends = recipe(wrap, tmp_path, steps=14), []
            hook = partial(lambda ends, *_: ends.append(time.perf_counter()), ends)
            with register_optimizer_step_post_hook(hook):
                train()
            seconds[name].append(median(b - a for a, b in pairwise(ends[2:])))
    ratio = median(seconds["ours"]) / median(seconds["TRL"])
    report(f"SFT in {budget / 2**20:.0f} MiB, 1.5 times what TRL's default needs: {ratio:.2f} of its step")


def grown(name, budget):
    command = [sys.executable, "-m", "benchmarks.process_growth", name, str(budget)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("name", "budget"), [("transformer", 700), ("cnn", 550), ("unroll", 20)])
def test_the_growth_of_the_process(name, budget, report):
    eager, ours = grown(name, 0), grown(name, budget)
    report(
        f"{name} in {budget} MiB: it grows by {ours['grown']:.0f} MiB, and by {eager['grown']:.0f} in "
        f"eager; a step takes {ours['seconds'] / eager['seconds']:.2f} times as long"
    )
    assert name == "unroll" or ours["grown"] <= 1.15 * budget
