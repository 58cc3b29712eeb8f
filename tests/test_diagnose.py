import matplotlib
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accuracy, models
from tests.support import digits
from tests.training.models import assert_same, batches, classifier, compiled, fit, state

matplotlib.use("Agg")


def test_the_errors_match_an_independent_measurement():
    case = accuracy.Case("", lambda: models.mlp(16, 32, 10), 2000, "floor")
    problem = accuracy.Problem(case, "bfloat16")
    exact = problem.in_precision("float32")
    rows = mg.diagnose(compiled(problem.model), problem.x, problem.y).rows
    assert [row.path for row in rows] == [weight.path for weight in problem.model.trainable_weights]
    measured = {
        "error": problem.function(mg.GradientTape)(1.0),
        "stock_error": problem.function(tf.GradientTape)(1.0),
        "floor": problem.reference,
    }
    for name, gradients in measured.items():
        np.testing.assert_allclose(
            [getattr(row, name) for row in rows], problem.errors(gradients, exact), rtol=0.02
        )
    assert rows[-1].stock_error > 10 * rows[-1].error


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: models.cnn(8),
        lambda: models.transformer(1, 8, 16),
        lambda: models.lstm(6, unroll=True),
    ],
    ids=["CNN with batch norm", "transformer", "LSTM"],
)
def test_the_floor_matches_a_replay_on_the_stock_tape(build, dtype):
    problem = accuracy.Problem(accuracy.Case("", build, 16, "floor"), dtype)
    expected = problem.errors(problem.reference, problem.in_precision("float32"))
    rows = mg.diagnose(compiled(problem.model), problem.x, problem.y, kernels="emulated").rows
    assert [row.negligible for row in rows] == problem.is_zero
    floors = [row.floor for row in rows if not row.negligible]
    np.testing.assert_allclose(floors, expected, rtol=0.05)


@pytest.mark.parametrize("policy", ["mixed_float16", "float16"])
def test_nothing_changes_and_dropout_and_zero_gradients_do_not_pose_as_error(policy):
    model = mg.attach(compiled(classifier(policy, dropout=0.5, penalty=mg.layers.JacobianPenalty)))
    fit(model, batches(2))
    before, config = state(model), model.to_json()
    report = mg.diagnose(model, *digits(32))
    assert_same(state(model), before)
    assert model.to_json() == config
    assert [row.path.split("/")[-2:] for row in report.rows if row.negligible] == [
        ["hidden", "bias"]
    ]
    assert max(row.error for row in report.rows) < 0.01


def test_underflow_is_counted_and_plotted(tmp_path):
    model = models.built(lambda: models.mlp(*[16] * 15, 10, activation="sigmoid"), "mixed_float16")
    report = mg.diagnose(compiled(model), *models.batch_for(model, 8))
    assert (report.rows[0].underflow, report.rows[-1].underflow) == (1, 0)
    assert all(row.path in str(report) and row.path in report._repr_html_() for row in report.rows)
    figure = report.plot(tmp_path / "ranges.png")
    assert len(figure.axes[0].get_yticklabels()) == len(report.rows)
    assert (tmp_path / "ranges.png").stat().st_size > 0


def test_the_layer_whose_activations_overflow_is_named():
    x, y = digits(16)
    report = mg.diagnose(compiled(classifier("mixed_float16")), x * 6e4, y)
    assert [name.split("/")[-1] for name in report.overflowing_layers] == ["hidden"]
    assert "hidden' overflows float16" in str(report)


def test_an_uncompiled_model_is_refused():
    with pytest.raises(ValueError, match="built and compiled"):
        mg.diagnose(classifier(), *digits(4))
