"""TensorFlow on the CPU: the planned peak beside the allocator's."""

import pytest

import remat_opt as ro


def test_predicted_beside_measured(once, report):
    models = pytest.importorskip("tests.support.keras_models")
    from remat_opt.tensorflow import wrap

    _, step, arguments = models.cnn_step()
    report(
        f"tf.function: {models.measured_bytes(models.tf.function(step), arguments) / 2**20:.1f} MiB measured"
    )
    for budget, wrapped in once(
        lambda: {b: wrap(step, b, arguments) for b in ("100%", "70%", "55%")}
    ).items():
        planned = wrapped.plan.peak_ram - wrapped.graph.fixed_ram
        measured = models.measured_bytes(wrapped, arguments)
        report(f"  at {budget}: {planned / 2**20:.1f} MiB predicted, {measured / 2**20:.1f} measured")
        assert ro.simulate(wrapped.graph, wrapped.plan).valid
