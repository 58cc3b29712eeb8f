"""`derivatives` and `partials` of a function with several outputs, or with extra results."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import array, assert_close, normal

X = normal(3, 2)
A, B = array(X).T


def flow(x):
    a, b = tf.unstack(x, axis=1)
    return {"p": a**3 * b, "v": [tf.stack([a * b, b**2], 1), tf.sin(a)[:, None, None]]}


def like_flow(p, uv, w):
    return {"p": p, "v": [np.stack(uv, 1), w[:, None, None]]}


@pytest.mark.quick
def test_each_kind_has_the_outputs_structure(run):
    kinds = "value", "jacobian", "laplacian", "hessian"
    value, jacobian, laplacian, hessian = run(lambda x: mg.derivatives(flow, x, kinds), X)
    zero, rows = 0 * A, lambda *columns: np.stack(columns, 1)
    assert_close(value, flow(X))
    expected = like_flow(
        rows(3 * A**2 * B, A**3), [rows(B, A), rows(zero, 2 * B)], rows(np.cos(A), zero)
    )
    assert_close(jacobian, expected)
    assert_close(laplacian, like_flow(6 * A * B, [zero, zero + 2], -np.sin(A)))
    assert_close(tf.nest.map_structure(tf.linalg.trace, hessian), laplacian)


def test_taylor_mode_takes_an_unknown_batch_and_several_inputs():
    function = lambda x: mg.partials(
        lambda pair: flow(tf.concat(pair, 1)), (x[:, :1], x[:, 1:]), [(), (0, 0, 1)]
    )
    value, third = tf.function(function, [tf.TensorSpec([None, 2])], jit_compile=True)(X)
    assert_close(value, flow(X))
    assert_close(third, like_flow(6 * A, [0 * A, 0 * A], 0 * A))


@pytest.mark.parametrize("samples", [None, 2])
def test_each_output_has_its_own_divergence(samples):
    found = mg.derivatives(lambda x: (x**2, 3 * x), X, "divergence", samples=samples)
    assert_close(found, (2 * (A + B), 0 * A + 6))


def test_extra_results_come_back_as_they_are():
    function = lambda x: (x**3, {"count": 7, "total": tf.reduce_sum(x)})
    laplacian, aux = mg.derivatives(function, X, "laplacian", has_aux=True)
    (slope,), again = mg.partials(function, X, [(1,)], has_aux=True)
    assert_close([laplacian, slope[:, 1]], [6 * X, 3 * B**2])
    assert aux == again == {"count": 7, "total": tf.reduce_sum(X)}


def test_a_result_that_is_no_batch_is_refused():
    with pytest.raises(ValueError, match="has_aux=True"):
        mg.derivatives(lambda x: (x, tf.reduce_sum(x)), X)
    with pytest.raises(TypeError, match=r"must return \(value, aux\)"):
        mg.partials(tf.sin, X, [(0,)], has_aux=True)


def test_a_list_with_a_row_for_each_example_is_still_one_array():
    with pytest.warns(UserWarning, match="may interact at Unpack"):
        found = mg.derivatives(lambda x: [row**2 for row in tf.unstack(x)], X)
    assert_close(found, tf.linalg.diag(2 * X))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_model_with_named_outputs_trains_on_their_derivatives(policy):
    keras.config.set_dtype_policy(policy)
    points = keras.Input((2,))
    hidden = keras.layers.Dense(8, "tanh")(points)
    network = keras.Model(
        points, {name: keras.layers.Dense(1, use_bias=False)(hidden) for name in "uv"}
    )
    value, laplacian = mg.layers.Derivative(network, ("value", "laplacian"))(points)
    model = mg.attach(keras.Model(points, laplacian["u"] + value["v"]), kernels="emulated")
    expected = mg.derivatives(lambda x: network(x)["u"], X, "laplacian") + array(network(X)["v"])
    assert_close(model(X), expected, 2e-3, 2e-3)
    model.compile(keras.optimizers.Adam(0.02), "mse", jit_compile=True)
    losses = model.fit(X, np.ones([3, 1]), epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
