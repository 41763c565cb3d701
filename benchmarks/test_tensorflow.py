"""TensorFlow on the CPU: the planned peak beside the allocator's, and beside the process's growth."""

import sys
from functools import partial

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


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize(("name", "batch"), [("MobileNetV2", 128), ("ResNet50", 128), ("EfficientNetB0", 64)])
def test_the_process_grows_by_what_the_plan_says(once, report, name, batch):
    models = pytest.importorskip("tests.support.keras_models")
    fit = partial(
        models.with_default_settings, models.growth_in_fit, partial(models.application, name), batch
    )
    plain, wrapped = once(lambda: [fit(None), fit("50%")])
    for label, run in (("plain", plain), (f"50%, {wrapped.planned / 2**20:.0f} MiB planned", wrapped)):
        times = f"first step {run.first_seconds:.0f} s, then {run.seconds:.1f} s"
        report(f"{name}, {label}: grew by {run.grown / 2**20:.0f} MiB, {times}")
    assert wrapped.loss == pytest.approx(plain.loss, rel=1e-3)
    assert wrapped.grown == pytest.approx(wrapped.planned, rel=0.15)


def test_layers_beside_operations(once, report):
    models = pytest.importorskip("tests.support.keras_models")
    peaks = once(lambda: {kind: models.activation_peaks(kind) for kind in models.BLOCKS})
    for kind, (by_layer, by_operation) in peaks.items():
        report(f"{kind}: from_keras {by_layer / 2**20:.1f} MiB, from_function {by_operation / 2**20:.1f} MiB")
        assert by_layer == pytest.approx(by_operation, rel=0.25)
