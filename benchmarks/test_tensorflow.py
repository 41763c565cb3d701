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


def test_a_wrapped_model_beside_a_plain_one(once, report):
    models = pytest.importorskip("tests.support.keras_models")
    (plain, _), *wrapped = once(lambda: models.in_fresh_process(False, models.compare_fits, ("70%", "50%")))
    report(f"plain: {plain / 2**20:.1f} MiB requested")
    for label, (requested, predicted) in zip(("70%", "50%"), wrapped, strict=True):
        report(f"{label}: {predicted / 2**20:.1f} MiB predicted, {requested / 2**20:.1f} MiB requested")
        assert requested < plain


def test_layers_beside_operations(once, report):
    models = pytest.importorskip("tests.support.keras_models")
    peaks = once(lambda: {kind: models.activation_peaks(kind) for kind in models.BLOCKS})
    for kind, (by_layer, by_operation) in peaks.items():
        report(f"{kind}: from_keras {by_layer / 2**20:.1f} MiB, from_function {by_operation / 2**20:.1f} MiB")
        assert by_layer == pytest.approx(by_operation, rel=0.25)
