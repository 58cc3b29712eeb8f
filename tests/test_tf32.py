"""Where a GPU's TF32 matters. It rounds the operands of a float32 product to 11 bits."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from benchmarks import emulation
from tests.support import digits, gradient, mlp, normal, relative_error
from tests.training.models import classifier, compiled

switch = tf.config.experimental.enable_tensor_float_32_execution


@pytest.fixture(autouse=True)
def _switched_on_afterwards():
    yield
    switch(True)


def on_a_gpu(function, *args):
    @tf.function(jit_compile=True, autograph=False)
    def traced():
        results = function(*args)
        emulation.make_traced_products_tf32()
        return results

    return traced()


def test_the_emulation_gives_tensorflows_own_example():
    x, y = tf.fill((1024, 1024), 1.0001), tf.ones((1024, 1024))
    with emulation.eager_tf32():
        assert (x @ y)[0, 0] == on_a_gpu(tf.matmul, x, y)[0, 0] == 1024
        switch(False)
        assert float((x @ y)[0, 0]) == pytest.approx(1024.1, abs=0.02)


def test_diagnose_judges_against_true_float32_and_leaves_the_switch_as_it_was():
    model, batch = compiled(classifier("mixed_float16", batch_norm=False)), digits(32)
    expected = mg.diagnose(model, *batch, kernels="emulated")
    with emulation.eager_tf32():
        report = mg.diagnose(model, *batch, kernels="emulated")
    assert tf.config.experimental.tensor_float_32_execution_enabled()
    for ours, theirs in zip(report.rows, expected.rows, strict=True):
        assert (ours.error, ours.floor) == (theirs.error, theirs.floor)
    switch(False)
    mg.diagnose(model, *batch)
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


def test_stabilize_runs_its_references_in_true_float32():
    model, seen = mlp(64, 16, 10, dtype="mixed_float16"), set()
    first, is_on = model.layers[0], tf.config.experimental.tensor_float_32_execution_enabled
    first.activation = lambda x: seen.add((x.dtype.name, is_on())) or tf.tanh(x)
    mg.stabilize(model, digits(8)[0])
    assert seen == {("float16", True), ("float32", False)}


def laplacian(network, x):
    return mg.derivatives(network, x, "laplacian")


def jacobian(network, x):
    return mg.derivatives(network, x, "jacobian")


def in_float32_kernels(network, x):
    tape = functools.partial(mg.GradientTape, kernels="float32")
    return gradient(lambda x: tf.reduce_sum(tf.sin(network(x))), x, tape=tape)


@pytest.mark.parametrize("function", [laplacian, jacobian, in_float32_kernels])
def test_a_derivative_has_three_digits_and_six_with_the_switch_off(function):
    network, wide = mlp(2, 64, 64, 1), mlp(2, 64, 64, 1, dtype="float64")
    wide.set_weights(network.get_weights())
    x = normal(128, 2)
    exact = function(wide, tf.cast(x, tf.float64))
    assert 1e-4 < relative_error(on_a_gpu(function, network, x), exact) < 2e-3
    switch(False)
    assert relative_error(on_a_gpu(function, network, x), exact) < 2e-6


def test_emulated_kernels_are_the_same_with_it():
    """TF32 holds every value of both half dtypes."""
    for dtype in ("mixed_float16", "mixed_bfloat16"):
        network, x = mlp(8, 16, 4, dtype=dtype), normal(32, 8)
        tape = functools.partial(mg.GradientTape, kernels="emulated")
        expected = gradient(network, x, tape=tape)
        with emulation.eager_tf32():
            np.testing.assert_array_equal(gradient(network, x, tape=tape), expected)


def test_check_gradients_is_out_of_its_reach():
    with emulation.eager_tf32():
        mg.check_gradients(lambda x, w: tf.tanh(x @ w), (normal(3, 4), normal(4, 2)))
        with pytest.raises(ValueError, match="computes in float64"):
            mg.check_gradients(mlp(4, 2), (normal(3, 4),))
