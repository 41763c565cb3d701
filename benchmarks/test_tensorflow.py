"""TensorFlow on the CPU: the planned peak beside the allocator's."""

import pytest

BUDGETS = ("100%", "75%", "60%")


@pytest.mark.parametrize("onednn", [False, True])
def test_predicted_beside_measured(once, report, onednn):
    models = pytest.importorskip("tests.support.keras_models")
    runs = once(lambda: models.in_fresh_process(onednn, models.compare_steps, BUDGETS))
    for label, run in zip(("plain", *BUDGETS), runs, strict=True):
        figures = {"predicted": run.predicted, "requested": run.requested, "in chunks": run.in_chunks}
        text = ", ".join(f"{size / 2**20:.1f} MiB {name}" for name, size in figures.items() if size)
        report(f"oneDNN {'on' if onednn else 'off'}, {label}: {text}")
    assert all(run.requested < 1.03 * run.predicted for run in runs[1:])
