import keras
import matplotlib
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accuracy, models
from tests.stabilize.cases import around, in_policy, pair
from tests.support import digits, normal, with_int4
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


@pytest.mark.each_once
@pytest.mark.slow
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
    assert all(
        row.path in report.full() and row.path in report._repr_html_() for row in report.rows
    )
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


def after_a_weight(function, policy="mixed_float16"):
    """`function` of the input, which first passes through a product that changes nothing."""
    same = keras.layers.Dense(2, None, False, "identity", dtype=policy)
    model = keras.Sequential([keras.Input((2,)), same, around(function, policy)])
    model.compile("sgd", "mae")
    return model


class TestVerdicts:
    @pytest.mark.core
    @pytest.mark.quick
    def test_safe(self):
        report = mg.diagnose(compiled(classifier("mixed_float16")), *digits(16))
        assert (report.verdict, report.trouble) == ("safe", None)
        assert str(report).startswith("Safe. ")

    @pytest.mark.core
    @pytest.mark.quick
    def test_safe_after_stabilize_and_then_safe(self):
        model, (x, y) = compiled(pair()[0]), digits(16)
        report = mg.diagnose(model, x, y)
        first, second, *rest = str(report).splitlines()
        assert first.startswith("Safe after stabilize. ")
        assert "Cast in layer 'net/wild/wild_down' overflows" in second  # Of its kernel.
        assert np.isnan(model(x)).any()
        assert not any(row.negligible for row in report.rows)
        assert len(rest) < 20
        assert "4 more weights" in str(report)
        mg.stabilize(model, x, y)
        assert mg.diagnose(model, x, y).verdict == "safe"

    @pytest.mark.core
    def test_use_bfloat16(self):
        model = after_a_weight(lambda x: tf.cast(tf.square(tf.cast(x, "float16")), x.dtype))
        report = mg.diagnose(model, np.float32([[300, 1]]), np.zeros((1, 2)))
        assert str(report).startswith("Use bfloat16. Square in layer 'm/f' overflows")

    @pytest.mark.core
    def test_bad_data_is_not_blamed_on_the_dtype(self):
        x, y = digits(4)
        report = mg.diagnose(compiled(classifier("mixed_float16")), x * np.nan, y)
        assert str(report).startswith("Not safe. ")
        assert "x holds inf or NaN" in report.reason
        assert not any(row.negligible for row in report.rows)

    @pytest.mark.core
    def test_an_infinite_slope_is_not_safe(self):
        report = mg.diagnose(after_a_weight(tf.sqrt), np.float32([[0, 1]]), np.full((1, 2), 5.0))
        assert report.verdict == "not safe"

    @pytest.mark.core
    @pytest.mark.parametrize("x", [[300, 400], [6e-5, 8e-5]])
    def test_a_norm_that_hides_its_squares_is_named(self, x):
        model = after_a_weight(lambda x: tf.minimum(tf.norm(x, axis=1), 1e3))
        report = mg.diagnose(model, np.float32([x]), np.full(1, -1.0))
        assert report.verdict == "safe after stabilize"
        assert report.trouble.startswith("Mul in layer 'm/f'")

    @pytest.mark.core
    def test_attention_scores_are_named_and_their_nan_is_not_called_zero(self):
        def build():
            query, keys = keras.Input((1, 1)), keras.Input((2, 1))
            same = keras.layers.Dense(1, None, False, "ones")
            return keras.Model([query, keys], keras.layers.Attention(name="a")([same(query), keys]))

        model = in_policy("mixed_float16", build)
        model.compile("sgd", "mae")
        x = [np.float32([[[200]]]), np.float32([[[400], [200]]])]
        report = mg.diagnose(model, x, np.zeros((1, 1, 1)))
        assert "MatMul" in report.trouble
        assert "'a' overflows float16: it reaches 8e+04" in report.trouble
        assert not report.rows[0].negligible
        assert "true gradient is zero" not in str(report)


def test_the_worst_weights_come_first():
    model = models.built(lambda: models.mlp(*[16] * 9, 10, activation="tanh"), "mixed_bfloat16")
    report = mg.diagnose(compiled(model), *models.batch_for(model, 8))
    shown = [line.split()[0] for line in str(report).splitlines() if "/" in line]
    assert shown == [row.path for row in sorted(report.rows, key=lambda row: -row.error)[:8]]


def test_sample_weights_weigh_the_gradient():
    model, x = after_a_weight(lambda x: x), np.float32([[1, 2], [300, 300]])
    report = mg.diagnose(model, x, np.zeros((2, 2)), sample_weight=np.float32([4, 0]))
    assert report.rows[0].sizes[-1] == pytest.approx(2)  # 2 * 4, over 2 examples and 2 outputs.


@pytest.mark.parametrize(
    ("mode", "lora", "policy"),
    [
        pytest.param("int4", True, "mixed_bfloat16", marks=with_int4),
        ("int8", True, "mixed_bfloat16"),
        ("int8", False, "float32"),
    ],
)
@pytest.mark.filterwarnings("ignore:The stock tape fails on this model")  # Before Keras 3.16.
def test_a_quantized_model_gets_a_report(mode, lora, policy):
    model = models.built(lambda: models.mlp(16, 32, 10), policy)
    for layer in model.layers:
        layer.quantize(mode)
        if lora:
            layer.enable_lora(2)
    report = mg.diagnose(compiled(model), normal(16, 16), np.arange(16) % 10)
    assert report.verdict == "safe"
    assert [row.path for row in report.rows] == [each.path for each in model.trainable_weights]
    assert max(row.error for row in report.rows) < 0.05
