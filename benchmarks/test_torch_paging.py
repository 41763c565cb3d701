"""Paging to files on the CPU: the predicted step time beside the measured one, with overlap and without.

Every variant has the same budget in bytes, and all take turns in one run. Compute gets one thread, so that
a core is left for the transfers. A prediction is the plan's cost, set against its own base cost.
"""

from functools import partial

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import remat_opt as ro
import remat_opt.torch as rt
from benchmarks.torch_steps import interleaved_medians, warmed
from tests.support import torch_models
from tests.support.torch_checks import assert_identical, gradients
from tests.support.torch_models import measured_peak, resident_bytes

SHARE, STEPS = 0.6, 21
SUBJECTS = {
    "llama": partial(
        torch_models.llama, 4, batch=2, length=256, hidden_size=256, intermediate_size=768, vocab_size=512
    ),
    "unet": partial(torch_models.unet, 4, 128),
}
ONLY_PAGES = {"method": ro.formulations.AdaptiveOffload(recompute=False)}
VARIANTS = {
    "recompute only": {},
    "page only, no overlap": {"storage": "measure", **ONLY_PAGES},
    "page only, overlap": {"channels": 2, **ONLY_PAGES},
    "both, no overlap": {"storage": "measure"},
    "both, overlap": {"channels": 2},
}


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("cold_cache", "one_thread")
@pytest.mark.parametrize("executor", ["tape", "traced"])
@pytest.mark.parametrize("subject", SUBJECTS)
def test_predicted_and_measured_step_time(subject, executor, once, report):
    model, batch = SUBJECTS[subject]()
    fixed = resident_bytes(model, batch)
    budget = fixed + int(SHARE * (measured_peak(model, batch) - fixed))
    expected = [x.clone() for x in gradients(model)]
    # A constraint that binds nothing selects the traced executor.
    extra = {"constraints": [ro.constraints.NeverPage([])]} if executor == "traced" else {}
    models = {
        name: warmed(rt.wrap(model, budget, time_limit=2, **options, **extra), batch)
        for name, options in VARIANTS.items()
    }
    seconds = once(lambda: interleaved_medians({"eager": model, **models}, batch, STEPS))
    storage = models["both, overlap"].plan.storage
    report(
        f"{subject}, {executor}: eager takes {seconds['eager']:.3f} s; {budget / 2**20:.0f} MiB; files take "
        f"{storage.write_bandwidth / 1e9:.1f} GB/s and give {storage.read_bandwidth / 1e9:.1f} GB/s"
    )
    for name, wrapped in models.items():
        plan, graph = wrapped.plan, wrapped.graph
        paged = sum(graph.node(node).cost_ram for action, node in plan.schedule if action == "page_out")
        report(
            f"  {name}: pages {paged / 2**20:.0f} MiB; predicted {plan.cost:.3f} s ({plan.overhead:+.1%}), "
            f"measured {seconds[name]:.3f} s ({seconds[name] / seconds['eager'] - 1:+.1%})"
        )
        assert measured_peak(wrapped, batch) <= budget
        assert_identical(gradients(wrapped), expected)
