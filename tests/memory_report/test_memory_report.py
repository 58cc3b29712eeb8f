"""The report against sizes that are worked out by hand. benchmarks/tiling.py has the compiler's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.support import values
from tests.training import models

ROWS, WIDE = 4096, 2048
ACTIVATION = ROWS * WIDE * 4
SPECS = tf.TensorSpec([ROWS, 4]), tf.TensorSpec([ROWS, 1])


def wide(**options):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(WIDE, "tanh", use_bias=False, name="wide>1")
    model = keras.Sequential([keras.Input((4,)), hidden, layers.Dense(1, name="last")], name="net")
    model.compile("adam", "mse", **options)
    return model


@pytest.mark.quick
@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_peak_is_a_tanhs_input_result_and_cotangent(jit_compile):
    report = mg.memory_report(wide(jit_compile=jit_compile), *SPECS)
    assert 3 * ACTIVATION <= report.peak <= (3.05 if jit_compile else 5.05) * ACTIVATION
    assert report.plain is report.planned
    assert {"net/wide>1", "net/last"} <= report.plain.layers.keys()
    assert report.plain.tensors[0][:3] == (ACTIVATION, (ROWS, WIDE), "float32")
    assert report.weights == 4 * (5 * WIDE + 1)
    assert 2 * report.weights <= report.optimizer_state < 2.01 * report.weights


def test_it_shows_the_step_with_the_options_and_without(tmp_path):
    report = mg.memory_report(mg.attach(wide(jit_compile=True), memory_budget="8MiB"), *SPECS)
    assert 0 < report.peak <= 8 * 2**20 < 3 * ACTIVATION <= report.plain.peak
    assert report.planned.tensors[0].is_tiled
    assert not any(each.is_tiled for each in report.plain.tensors)
    assert "with memory_budget='8MiB', and 96" in str(report)
    assert "a tile of " in str(report)
    assert "<td>net/wide&gt;1</td>" in report._repr_html_()
    pytest.importorskip("matplotlib")
    course, _ = report.plot(tmp_path / "memory.png").axes
    highest = [max(line.get_ydata()) * 2**20 for line in course.lines]
    np.testing.assert_allclose(highest, [report.peak, report.plain.peak], atol=1)
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")


def test_recomputation_lowers_it():
    blocks = [layers.Dense(64, "relu") for _ in range(24)]
    model = keras.Sequential([keras.Input((4,)), *blocks, layers.Dense(1)])
    mg.attach(model, activation_memory=0.4).compile("sgd", "mse", jit_compile=False)
    report = mg.memory_report(model, *SPECS)
    assert report.plain.peak >= 24 * ROWS * 64 * 4
    assert report.peak < 0.55 * report.plain.peak


def test_data_a_dataset_and_specs_give_one_answer():
    model, x, y = wide(), np.ones((ROWS, 4), "float32"), np.ones((ROWS, 1), "float32")
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(ROWS)
    peaks = {
        mg.memory_report(model, *each).peak for each in (SPECS, (x, y), (x, SPECS[1]), [dataset])
    }
    assert len(peaks) == 1


@pytest.mark.parametrize("attached", [False, True])
def test_it_runs_nothing_and_training_goes_on_as_it_would(attached):
    x, y = np.random.default_rng(0).normal(size=(2, 8, 4))
    found = []
    for reported in (False, True):
        keras.config.set_dtype_policy("mixed_float16")
        model = mg.attach(wide(), memory_budget="1GB") if attached else wide()
        model.train_on_batch(x, y[:, :1])
        if reported:
            mg.memory_report(model, *SPECS)
        logs = model.fit(x, y[:, :1], shuffle=False, verbose=0).history
        found.append((logs, values([*model.variables, *model.optimizer.variables])))
    assert found[0][0] == found[1][0]
    models.assert_same(found[0][1], found[1][1])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_under_a_strategy_it_is_one_replicas(strategy, jit_compile):
    alone = mg.memory_report(wide(jit_compile=jit_compile), *SPECS).peak
    with strategy.scope():
        model = mg.attach(wide())
        model.compile("adam", "mse", jit_compile=jit_compile)
    assert mg.memory_report(model, *SPECS).peak == pytest.approx(alone, rel=0.02)


@pytest.mark.parametrize(
    ("make", "specs", "message"),
    [
        (lambda: keras.Sequential([layers.Dense(1)]), SPECS, r"compiled Keras model.*compile\(\)"),
        (lambda: wide(run_eagerly=True), SPECS, "Compile without run_eagerly"),
        (wide, (tf.TensorSpec([None, 4]), SPECS[1]), r"every length.*\(None, 4\).*the largest"),
    ],
)
def test_what_it_cannot_measure_is_refused(make, specs, message):
    with pytest.raises(ValueError, match=message):
        mg.memory_report(make(), *specs)
