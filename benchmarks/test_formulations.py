"""Offload, LP rounding and the largest batch."""

from statistics import geometric_mean

import pytest

import remat_opt as ro

ROUNDED = ("keras_vgg16", "keras_vgg19", "keras_unet", "keras_fcn8", "keras_segnet")
# The batch that each graph was measured at, and the gain in the Checkmate paper.
BATCHES = {"keras_mobilenet": (512, 5.1), "keras_unet": (32, 3.8)}


def test_offload_rows(targets, once, report):
    rows = targets("offload")

    def solve(row):
        rules = {"objective": "energy", "max_slowdown": row.max_slowdown, "overlap": True}
        return ro.solve(row.graph(), row.budget, "adaptive-offload", gap=5e-6, **rules)

    results = once(lambda: [solve(row) for row in rows])
    worst = max(abs(result.cost / row.best_known - 1) for row, result in zip(rows, results, strict=True))
    report(
        f"offload: longest {max(r.seconds for r in results):.2f} s, at most {worst:.1e} from the best known"
    )
    assert {result.status for result in results} == {"optimal"}
    assert worst <= 1e-5


def test_a_preset_gives_poets_own_transfer_energy(targets):
    row = next(row for row in targets("offload") if row.name == "edge_resnet18_cifar_a72")
    rules = {"objective": "energy", "max_slowdown": row.max_slowdown, "storage": "raspberry-pi-4"}
    result = ro.solve(row.graph(), row.budget, "adaptive-offload", overlap=True, gap=1e-5, **rules)
    assert result.cost == pytest.approx(row.best_known, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "method", "graphs", "most"),
    [
        ("rounding", ro.formulations.Rounding(bare=True), ROUNDED, 1.03),
        ("adaptive-rounding", "adaptive-rounding", None, 1.02),
    ],
)
def test_rounding(name, method, graphs, most, targets, once, report):
    rows = [row for row in targets("proven") if graphs is None or row.name in graphs]
    results = once(lambda: [ro.solve(row.graph(), row.budget, method) for row in rows])
    assert {result.found_by for result in results} == {name}
    ratios = [result.cost / row.best_known for row, result in zip(rows, results, strict=True)]
    report(
        f"{name}: {len(rows)} rows, geometric mean {geometric_mean(ratios):.4f} of the optimum, worst "
        f"{max(ratios):.4f}, longest {max(r.seconds for r in results):.1f} s, "
        f"{sum(r.stats['repaired'] for r in results)} from a repaired sample"
    )
    assert geometric_mean(ratios) <= most


def test_largest_batch(targets, once, report):
    graphs = {row.name: row.graph() for row in targets("proven") if row.name in BATCHES}
    answers = once(lambda: {name: ro.max_batch(g, "16GB", BATCHES[name][0]) for name, g in graphs.items()})
    for name, answer in answers.items():
        report(
            f"{name} in 16 GB: batch {answer.plain_batch_size} to {answer.batch_size} "
            f"(bound {answer.batch_bound}), {answer.gain:.2f} times at {answer.plan.overhead:.1%} overhead; "
            f"the paper has {BATCHES[name][1]}"
        )
        assert ro.simulate(answer.graph, answer.plan).valid


def test_the_full_lp(targets, once, report):
    row = next(row for row in targets("proven") if str(row) == "keras_resnet50-80%")
    relaxation = once(lambda: ro.build_model(row.graph(), row.budget, "checkmate").relax())
    report(f"{row}: the full LP is {relaxation.lower_bound:.1f}, in {relaxation.seconds:.1f} s")
    assert relaxation.status == "optimal"
