"""The whole front, from half the memory up."""

import pytest

import remat_opt as ro


def measure(name, graph, once, report):
    front = once(lambda: ro.front(graph, "50%", "100%"))
    lacking = "" if front.none_fits_in is None else f", none fits in {front.none_fits_in:,} B"
    report(f"{name}: {len(front.plans)} plans, gap {front.gap:.2%}, {front.seconds:.1f} s{lacking}")
    assert all(ro.simulate(graph, plan).valid for plan in front.plans)
    assert front.gap <= 0.005


@pytest.mark.parametrize("name", ["resnet50", "transformer:12", "unet"])
def test_built_in(name, once, report):
    measure(name, ro.examples.load(name), once, report)


@pytest.mark.parametrize("name", ["torch_resnet50", "torch_gpt2_small", "torch_llama_7b"])
def test_traced(name, targets, once, report):
    measure(name, next(row for row in targets("proven") if row.name == name).graph(), once, report)
