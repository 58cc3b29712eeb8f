"""Padding changes no penalty and no derivative, and the wrapped layer's mask goes on."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.support import assert_close, normal

# Keras says this of every model that is given a mask, though its layers use it.
pytestmark = [
    pytest.mark.core,
    pytest.mark.filterwarnings("ignore:Layer 'inner' .* does not support masking"),
]
TOKENS, PADDED = np.array([[1, 2], [3, 4]]), np.array([[1, 2, 0, 0], [3, 4, 0, 0]])
PENALTIES = {
    "jacobian": lambda layer: mg.layers.JacobianPenalty(layer, 1.0, projections=None),
    "gradient": lambda layer: mg.layers.GradientPenalty(layer, 1.0),
    "spectral": lambda layer: mg.layers.SpectralPenalty(layer, 1.0, iterations=40, seed=0),
}


def inner(*stack):
    return keras.Sequential([keras.Input((None, 3)), *stack], name="inner")


def on_tokens(layer, length=None):
    tokens = keras.Input((length,), dtype="int32")
    return keras.Model(tokens, layer(layers.Embedding(5, 3, "he_normal", mask_zero=True)(tokens)))


def added_loss(model, tokens, run=lambda function: function()):
    return run(lambda: (model(tokens, training=True), model.losses[0])[1])


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dense(2, "tanh", True, keras.initializers.RandomNormal(0, 1.5)),
        lambda: inner(layers.Dense(2), layers.GlobalAveragePooling1D()),
    ],
    ids=["by token", "pooled"],
)
def test_padding_leaves_a_penalty_as_it_is(make, penalty):
    model = on_tokens(PENALTIES[penalty](make()))
    expected = added_loss(model, TOKENS)
    assert expected > 0
    assert_close(added_loss(model, PADDED), expected, 1e-3)
    assert_close(added_loss(model, np.pad(PADDED, [[0, 1], [0, 0]])), expected, 1e-3)


@pytest.mark.quick
def test_the_exact_value_counts_the_real_tokens(run):
    model = on_tokens(PENALTIES["jacobian"](layers.Dense(3, kernel_initializer="identity")))
    assert_close(added_loss(model, np.array([[1, 2, 0], [3, 0, 0]]), run), (6 + 3) / 2 / 2)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_projection_has_only_real_outputs_in_half_precision_under_xla(policy):
    """Every direction has the same gain here, so one projection is exact."""
    keras.config.set_dtype_policy(policy)
    model = on_tokens(
        mg.layers.JacobianPenalty(layers.Dense(3, kernel_initializer="identity"), 1.0)
    )
    run = lambda function: tf.function(function, jit_compile=True, autograph=False)()
    assert_close(added_loss(model, PADDED, run), 3, 0.01)


def test_padded_inputs_are_left_out_where_they_reach_real_outputs():
    x = normal(1, 3, 1)
    x._keras_mask = tf.constant([[True, True, False]])
    total = lambda x: tf.reduce_sum(x, 1)
    assert_close(mg.penalties.squared_jacobian_norm(total, x), [2])
    assert_close(mg.derivatives(lambda x: total(x**2), x, "laplacian"), [[4]])


@pytest.mark.parametrize(
    "tokens", [[[1, 0], [3, 4]], [[1, 0, 0], [3, 4, 0]]], ids=["square", "wide"]
)
def test_a_model_that_pools_gives_the_loss_no_mask(tokens):
    pooling = inner(layers.Dense(2), layers.GlobalAveragePooling1D(), layers.Dense(2))
    model, y = on_tokens(mg.layers.JacobianPenalty(pooling)), np.array([[1.0, 2], [3, 4]])
    model.compile("sgd", "mse")
    tokens = np.array(tokens)
    assert_close(model.evaluate(tokens, y, verbose=0), np.mean((model(tokens) - y) ** 2))
    assert np.isfinite(mg.attach(model).fit(tokens, y, verbose=0).history["loss"]).all()


@pytest.mark.parametrize(
    "wrap",
    [
        mg.layers.GradientPenalty,
        lambda layer: mg.layers.Derivative(layer, "laplacian"),
        lambda layer: mg.layers.Derivative(layer, "jacobian", features=[0]),
        lambda layer: mg.layers.Partials(layer, [(0, 0)]),
    ],
    ids=["penalty", "laplacian", "jacobian", "partials"],
)
@pytest.mark.parametrize("as_model", [False, True], ids=["layer", "model"])
def test_the_loss_leaves_out_the_padding_of_a_wrapped_layers_output(wrap, as_model):
    dense = layers.Dense(2, "tanh")
    model = on_tokens(wrap(inner(dense) if as_model else dense), 4)
    (result,) = keras.tree.flatten(model(PADDED))
    model.compile("sgd", "mse", jit_compile=True)
    ones = keras.tree.map_structure(lambda y: np.ones((2, *y.shape[1:])), model.output)
    assert_close(model.evaluate(PADDED, ones, verbose=0), np.mean((result[:, :2] - 1) ** 2))


def test_derivatives_are_zero_at_padding_and_as_without_it_elsewhere(run):
    attention = layers.MultiHeadAttention(1, 2)
    attention.build((None, None, 3), (None, None, 3))
    x, mask = normal(2, 3, 3), tf.constant([[True, True, False]] * 2)

    def padded(x):
        x = tf.identity(x)
        x._keras_mask = mask
        return mg.derivatives(lambda x: attention(x, x), x, ("laplacian", "divergence"))

    laplacian, divergence = run(padded, x)
    expected = mg.derivatives(lambda x: attention(x, x), x[:, :2], ("laplacian", "divergence"))
    assert_close((laplacian[:, :2], divergence), expected, 1e-4, 1e-5)
    assert not np.any(laplacian[:, 2])
