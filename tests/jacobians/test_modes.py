"""`mode="auto"` gives reverse mode's values, and convolutions and pooling vectorize in both."""

import collections
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from mixedgrad._jacobians import cache, forward_mode, modes
from tests.jacobians.test_jacobians import jacobian, stock
from tests.support import STOCK_TAPE, array, assert_close, normal

layers = keras.layers


@pytest.fixture
def forward_passes(monkeypatch):
    """Counts the Jacobians that are computed forward, none of which may transpose a pullback."""
    calls, original = [], modes._forward
    monkeypatch.setattr(modes, "_forward", lambda *a, **k: calls.append(1) or original(*a, **k))
    monkeypatch.setattr(forward_mode, "by_transposing", None)
    return calls


def test_a_jacobian_through_max_pooling_that_keeps_the_shape(run):
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(32),
            layers.Reshape((4, 4, 2)),
            layers.MaxPooling2D(3, 1, "same"),
        ]
    )
    x, v = normal(2, 3), normal(2, 3, seed=1)
    expected = array(stock(model, x, "batch_jacobian")).reshape(2, 32, 3)

    def program(x):
        return [
            tf.reshape(jacobian(model, x, "batch_jacobian"), [2, 32, 3]),
            tf.reshape(mg.jvp(model, (x,), (v,))[1], [2, 32]),
            mg.penalties.spectral_norm(model, x, iterations=30, seed=0),
        ]

    pushed, norms = np.einsum("bij,bj->bi", expected, v), np.linalg.norm(expected, 2, (1, 2))
    assert_close(run(program, x), [expected, pushed, norms], rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("mode", ["auto", "reverse", "forward"])
def test_a_root_of_a_rectified_input(run, mode):
    function = lambda x: (tf.sqrt(tf.maximum(x, 0))[None] @ tf.ones([2, 3]))[0]
    assert_close(run(mg.jacobian(function, mode=mode), tf.constant([-1.0, 4])), [[0, 0.25]] * 3)


@pytest.mark.parametrize("mode", ["auto", "reverse", "forward"])
def test_pairwise_distances_off_the_diagonal(run_without_xla, mode):
    def distances(points):
        every = tf.sqrt(tf.reduce_sum((points[:, None] - points) ** 2, -1))
        return tf.gather(tf.reshape(every, [-1]), [1, 2, 5])

    points, expected = array(normal(3, 2)), np.zeros([3, 3, 2])
    for row, (i, j) in enumerate([(0, 1), (0, 2), (1, 2)]):
        expected[row, i] = (points[i] - points[j]) / np.linalg.norm(points[i] - points[j])
        expected[row, j] = -expected[row, i]
    assert_close(run_without_xla(mg.jacobian(distances, mode=mode), normal(3, 2)), expected)


STEEP = [tf.sqrt, tf.math.log, tf.math.rsqrt, tf.acos, lambda x: x**0.3, lambda x: x * tf.sqrt(x)]
GENTLE = [tf.square, tf.nn.relu, tf.abs, tf.tanh, lambda x: x - x[::-1], lambda x: x * [0, 1, 2]]


@pytest.mark.parametrize("seed", range(24))
def test_auto_equals_reverse_at_zeros_and_infinite_slopes(run_without_xla, seed):
    random = np.random.default_rng(seed)
    pool = [*STEEP, *GENTLE, *GENTLE] if seed % 4 else GENTLE
    chosen = [pool[index] for index in random.integers(len(pool), size=3)]
    spread = tf.constant(random.integers(-1, 2, [3, 5]), "float32")

    def function(x):
        for each in chosen:
            x = each(x)
        return x[None] @ spread

    x = tf.constant(random.choice([0, 0, 1, -1, 0.5], 3), "float32")
    auto, reverse = (run_without_xla(mg.jacobian(function, mode=m), x) for m in ("auto", "reverse"))
    np.testing.assert_allclose(auto, reverse, rtol=1e-5, atol=1e-6)


def test_auto_equals_reverse_behind_a_division_by_zero(run):
    function = lambda x, divisor: tf.tile(tf.tanh(x / divisor), [2])
    found = run(mg.jacobian(function), tf.ones(2), tf.constant([0.0, 1]))
    assert_close(found, [[0, 0], [0, 1 - np.tanh(1) ** 2]] * 2)


@pytest.mark.parametrize("error", [ValueError(), tf.errors.NotFoundError(None, None, "No kernel")])
def test_auto_says_why_it_falls_back_when_forward_mode_fails(run, monkeypatch, error):
    monkeypatch.setattr(forward_mode, "by_rules", mock.Mock(side_effect=error))
    monkeypatch.setattr(cache, "_traces", collections.OrderedDict())
    with pytest.warns(UserWarning, match=f"in reverse mode.*raised {type(error).__name__}"):
        found = run(mg.jacobian(lambda x: tf.stack([x, 7 * x, x * x])), tf.constant(3.0))
    assert_close(found, [1, 7, 6])


def test_auto_says_why_it_computes_an_eager_result_with_an_inf_again():
    with pytest.warns(UserWarning, match="in reverse mode.*holds an inf or NaN"):
        found = mg.jacobian(lambda x: tf.stack([x, x * np.inf]))(tf.constant(3.0))
    assert found.numpy().tolist() == [1, np.inf]


ACTIVATIONS = sorted(
    name
    for name in dir(keras.activations)
    if not name.startswith("_") and name not in ("deserialize", "get", "serialize", "threshold")
)
LOSSES = sorted(
    name
    for name in dir(keras.losses)
    if name.islower()
    and not name.startswith("_")
    and name not in ("circle", "ctc", "deserialize", "get", "serialize")
)


def test_every_activation_and_loss_has_forward_rules(forward_passes):
    def function(x):
        results = [getattr(keras.activations, name)(x) for name in ACTIVATIONS]
        for name in LOSSES:
            labels = tf.constant([1, 3]) if name.startswith("sparse") else tf.eye(2, 4)
            extra = {"q": 0.5} if "generalized" in name else {}
            labels = tf.constant([1, 3]) if extra else labels
            results.append(getattr(keras.losses, name)(labels, tf.sigmoid(x), **extra))
        results.append(keras.losses.circle(tf.constant([0, 0, 1, 1]), tf.reshape(x, [4, 2]) / 9))
        for name in ("binary", "categorical"):
            results.append(getattr(keras.losses, f"{name}_crossentropy")(tf.eye(2, 4), x, True))
        return tf.concat([tf.reshape(each, [-1]) for each in results], 0)

    x, v = normal(2, 4), normal(2, 4, seed=1)
    u = normal(function(x).shape[0], seed=2)
    with STOCK_TAPE() as tape:
        tape.watch(x)
        y = function(x)
    expected = tf.reduce_sum(tape.gradient(y, x, u) * v)
    assert_close(tf.reduce_sum(mg.jvp(function, (x,), (v,))[1] * u), expected, rtol=1e-4)


def test_norms_and_attention_do_not_keep_auto_from_forward_mode(run, forward_passes):
    x = keras.Input((2,))
    hidden = layers.LayerNormalization()(layers.Reshape((3, 4))(layers.Dense(12, "gelu")(x)))
    hidden = layers.UnitNormalization()(layers.MultiHeadAttention(2, 2)(hidden, hidden))
    model, x = keras.Model(x, layers.GroupNormalization(2)(hidden)), normal(2, 2)
    assert_close(run(lambda x: jacobian(model, x), x), stock(model, x), rtol=1e-3, atol=1e-4)
    assert forward_passes == [1]


def test_a_called_model_is_followed_like_its_ops(run):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(8, "tanh"), layers.Reshape((2, 4))])
    called, x = tf.function(lambda x: model(x), autograph=False), normal(3, 2)
    found = run(lambda x: jacobian(called, x, "batch_jacobian", mode="forward"), x)
    assert_close(found, stock(model, x, "batch_jacobian"))


def test_many_sources_share_one_sweep(run, forward_passes):
    sources = [tf.Variable(1.0), tf.Variable([2.0, 3], dtype="float64"), tf.Variable([[4.0]])]

    def program():
        with mg.GradientTape() as tape:
            y = tf.tile(sources[0] * tf.cast(sources[1], "float32") + sources[2][0] ** 2, [3])
        return tape.jacobian(y, [*sources, sources[0]])

    first = np.array([2, 3] * 3)
    found = run(program)
    assert_close(found, [first, np.tile(np.eye(2), [3, 1]), np.full([6, 1, 1], 8), first])
    assert ([each.dtype.name for each in found[:2]], forward_passes) == (
        ["float32", "float64"],
        [1],
    )


SPATIAL = {
    "1-D causal, dilated": (lambda: layers.Conv1D(2, 2, padding="causal", dilation_rate=2), 1),
    "2-D strided": (lambda: layers.Conv2D(3, (3, 2), 2, "same"), 2),
    "2-D grouped": (lambda: layers.Conv2D(4, 2, groups=2), 2),
    "3-D": (lambda: layers.Conv3D(2, 2, (1, 2, 1), "same"), 3),
    "3-D dilated": (lambda: layers.Conv3D(1, 2, dilation_rate=2), 3),
    "1-D transposed": (lambda: layers.Conv1DTranspose(2, 3, 2), 1),
    "2-D transposed": (lambda: layers.Conv2DTranspose(1, 2, 2), 2),
    "3-D transposed": (lambda: layers.Conv3DTranspose(1, 2), 3),
    "depthwise, dilated": (
        lambda: layers.DepthwiseConv2D(2, depth_multiplier=2, dilation_rate=2),
        2,
    ),
    "separable": (lambda: layers.SeparableConv1D(3, 2, 2, "same"), 1),
    **{
        f"{kind} pooling, {rank}-D": (
            lambda k=kind, r=rank: getattr(layers, f"{k}Pooling{r}D")(2, 1 + r % 2, "same"),
            rank,
        )
        for kind in ("Max", "Average")
        for rank in (1, 2, 3)
    },
    "global pooling": (lambda: layers.GlobalMaxPooling2D(), 2),
}


@pytest.mark.each_once
@pytest.mark.cells
@pytest.mark.parametrize("name", SPATIAL)
def test_convolutions_and_pooling_vectorize_in_both_modes(run, name):
    """A fall back to the loop would warn, and so fail."""
    make, rank = SPATIAL[name]
    layer, x = make(), normal(2, *[3] * rank, 2)
    y = layer(x)
    sources, u = [x, *layer.weights], normal(*y.shape, seed=1)

    def stock_gradients(x, u):
        with STOCK_TAPE() as tape:
            tape.watch(x)
            y = tf.sin(layer(x))
        return tape.gradient(y, [x, *layer.weights], u)

    def program(x):
        with mg.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = tf.sin(layer(x))
        found = []
        for mode in ("reverse", "forward"):
            found += [
                tf.tensordot(u, j, u.shape.rank)
                for j in tape.jacobian(y, [x, *sources[1:]], mode=mode)
            ]
            each = tf.reshape(
                tape.batch_jacobian(y, x, mode=mode), [2, -1, x[0].shape.num_elements()]
            )
            found.append(tf.reshape(tf.einsum("bi,bij->bj", tf.reshape(u, [2, -1]), each), x.shape))
        loss = lambda x, u: tf.sin(layer(x)) * u
        return found + (
            mg.per_example_gradients(loss, layer.weights, x, u) if layer.weights else []
        )

    whole = stock_gradients(x, u)
    apart = zip(*(stock_gradients(x[i : i + 1], u[i : i + 1])[1:] for i in range(2)), strict=True)
    assert_close(run(program, x), [*whole, whole[0]] * 2 + list(map(tf.stack, apart)), atol=1e-4)
