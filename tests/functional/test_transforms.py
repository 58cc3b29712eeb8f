import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import mixedgrad as mg
from tests.support import STOCK_TAPE, array, assert_close, digits, gradient, mlp, normal

pytestmark = pytest.mark.quick

c = tf.constant


def test_grad_over_nested_structures_with_zeros_for_what_is_unused(run):
    def f(tree, scale):
        return tf.reduce_sum(tree["a"] ** 2) * scale, {"seen": tree["n"]}

    tree = {"a": c([1.0, 2.0]), "n": c(3), "unused": c(1.0)}
    gradients, aux = run(mg.grad(f, (0, 1), has_aux=True), tree, c(2.0))
    assert_close(gradients, ({"a": c([4, 8]), "n": None, "unused": 0}, 5))
    assert int(aux["seen"]) == 3


def test_an_argument_is_not_confused_with_the_same_tensor_in_a_closure(run):
    assert_close(run(lambda x: mg.value_and_grad(lambda y: x * y)(x), c(3.0)), (9, 3))
    assert_close(run(mg.grad(lambda x: x * mg.grad(lambda y: x + y)(x)), c(1.0)), 1)


def test_a_models_weights_can_be_the_argument(run):
    model, x = mlp(3, 4, 1), normal(2, 3)
    loss = lambda *_: tf.reduce_sum(model(x))
    expected = gradient(loss, *(w.value for w in model.weights), tape=STOCK_TAPE)
    assert_close(run(lambda: mg.grad(loss)(model.weights)), expected)


def test_autograph_reaches_the_users_function():
    def f(x):
        if x > 0:
            return x * x
        return -x

    assert_close(tf.function(lambda x: mg.grad(f)(x))(c(3.0)), 6)
    assert_close(tf.function(mg.grad(f))(c(-3.0)), -1)


def test_vjp_jvp_jacobian_hessian_and_hvp_match_closed_forms(run):
    a, x, v = normal(3, 2), normal(2, seed=1), normal(2, seed=2)
    f = lambda x: tf.sin(tf.linalg.matvec(a, x))
    total = lambda x: tf.reduce_sum(f(x))
    z = array(a) @ array(x)
    j, h = np.cos(z)[:, None] * array(a), array(a).T @ (-np.sin(z)[:, None] * array(a))
    assert_close(run(lambda x: mg.vjp(f, x)[1](tf.ones(3)), x), (j.sum(0),))
    assert_close(run(lambda x: mg.jvp(f, (x,), (v,)), x), (np.sin(z), j @ array(v)))
    assert_close(run(mg.jacobian(f), x), j)
    assert_close(run(mg.hessian(total), x), h)
    assert_close(run(lambda x: mg.hvp(total, (x,), (v,)), x), (h @ array(v),))


def test_jacobian_and_hessian_nest_outputs_outside_inputs():
    tree = {"a": c(2.0), "b": c(3.0)}
    assert_close(
        mg.jacobian(lambda t: [t["a"] * t["b"], t["b"]])(tree), [{"a": 3, "b": 2}, {"a": 0, "b": 1}]
    )
    assert_close(
        mg.hessian(lambda t: t["a"] ** 2 * t["b"])(tree),
        {"a": {"a": 6, "b": 4}, "b": {"a": 4, "b": 0}},
    )


@pytest.mark.parametrize("integer_tangent", [None, np.zeros(3, "int32")])
def test_jvp_of_grad_with_an_integer_primal(run, integer_tangent):
    f = mg.grad(lambda x, i: tf.reduce_sum(tf.gather(x, i)))
    primal, tangent = run(
        lambda x, i: mg.jvp(f, (x, i), (tf.ones([3, 4]), integer_tangent)),
        normal(3, 4),
        c([1, 1, 1]),
    )
    assert_close(primal, [[0] * 4, [3] * 4, [0] * 4])
    assert_close(tangent, np.zeros([3, 4]))


@pytest.mark.filterwarnings("ignore:mixedgrad can't vectorize")
def test_jvp_through_a_nonlinear_rule_takes_the_slow_right_path(run_without_xla):
    clipped = tf.custom_gradient(lambda x: (x + 0, lambda dy: tf.clip_by_value(dy, -1, 1)))
    with pytest.warns(UserWarning, match="can't use forward mode"):
        _, tangent = run_without_xla(
            lambda x: mg.jvp(lambda x: 5 * clipped(x), (x,), (c([2.0, 3.0]),)), normal(2)
        )
    assert_close(tangent, [2, 3])


def test_jvp_through_a_loop_matches_the_forward_accumulator(run):
    model = keras.Sequential([keras.Input((4, 2)), keras.layers.GRU(3)])
    x, v = normal(2, 4, 2), normal(2, 4, 2, seed=1)
    with tf.autodiff.ForwardAccumulator(x, v) as accumulator:
        y = model(x)
    assert_close(run(lambda x: mg.jvp(model, (x,), (v,))[1], x), accumulator.jvp(y), rtol=1e-4)


@pytest.mark.parametrize("shape", [0.1, 1.0, 10.0, 1000.0])
def test_a_gamma_samples_gradient_is_the_implicit_one(run_without_xla, shape):
    def sample(alpha):
        drawn = tf.random.stateless_gamma([50], [1, 2], alpha)
        return tf.reduce_sum(drawn), drawn

    ours, drawn = run_without_xla(mg.grad(sample, has_aux=True), tf.fill([50], shape))
    z, step, gamma = array(drawn), 1e-4 * shape**0.5, scipy.stats.gamma
    expected = (
        (gamma.cdf(z, shape - step) - gamma.cdf(z, shape + step)) / (2 * step) / gamma.pdf(z, shape)
    )
    assert_close(ours, expected, rtol=7e-4, atol=0)


def test_xlog1py_of_zero_has_no_slope_at_minus_one(run):
    assert_close(run(mg.grad(lambda y: tf.math.xlog1py(0.0, y)), c(-1.0)), 0)


def test_stop_gradient_holds_at_second_order_and_on_dictionaries(run):
    def f(x):
        return tf.sin(x) * mg.stop_gradient({"y": tf.cos(x), "n": None})["y"]

    assert_close(run(mg.grad(mg.grad(f)), c(1.0)), -np.sin(1) * np.cos(1))
    with pytest.raises(TypeError, match="For a function"):
        mg.stop_gradient({"f": f})


def looped(loss, weights, x, y):
    rows = [
        gradient(
            lambda *_, i=i: loss(x[i : i + 1], y[i : i + 1]),
            *(w.value for w in weights),
            tape=STOCK_TAPE,
        )
        for i in range(len(x))
    ]
    return [tf.stack(list(map(tf.convert_to_tensor, column))) for column in zip(*rows, strict=True)]


@pytest.mark.each_once
@pytest.mark.parametrize("kind", ["dense", "convolution", "embedding", "recurrent"])
@pytest.mark.filterwarnings("ignore:mixedgrad can't vectorize")
def test_per_example_gradients_match_a_loop(run, kind):
    layers = keras.layers
    middle = {
        "dense": [layers.Dense(4, "tanh"), layers.LayerNormalization()],
        "convolution": [
            layers.Reshape((8, 8, 1)),
            layers.Conv2D(2, 3, activation="tanh"),
            layers.AveragePooling2D(2),
        ],
        "embedding": [layers.Embedding(2, 3)],
        "recurrent": [layers.Reshape((8, 8)), layers.GRU(3)],
    }[kind]
    model = keras.Sequential([keras.Input((64,)), *middle, layers.Flatten(), layers.Dense(10)])
    x, y = digits(5)
    loss = lambda x, y: keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True)
    weights = model.trainable_weights
    ours = run(lambda x, y: mg.per_example_gradients(loss, weights, x, y), c(x), c(y))
    assert_close(ours, looped(loss, weights, x, y), rtol=1e-3, atol=1e-5)


def test_per_example_gradients_with_an_unknown_batch_size_and_dropout():
    w, dropout = tf.Variable(tf.ones(50)), keras.layers.Dropout(0.5)
    loss = lambda x: dropout(x, training=True) * w
    compiled = tf.function(
        lambda x: mg.per_example_gradients(loss, w, x),
        input_signature=[tf.TensorSpec([None, 50])],
        autograph=False,
    )
    first, second = compiled(tf.ones([2, 50])).numpy()
    assert set(first) == {0, 2}
    assert (first != second).any()


def test_check_gradients_passes_a_right_rule_and_names_the_order_of_a_wrong_one():
    def square_with(rule):
        return tf.custom_gradient(lambda x: (x * x, lambda dy: dy * rule(x)))

    args = ({"x": c([0.5, 1.5])}, 3)
    mg.check_gradients(lambda t, n: square_with(lambda x: 2 * x)(t["x"]) * n, args, order=3)
    for order, rule in ((1, lambda x: 2.01 * x), (2, lambda x: 2 * tf.stop_gradient(x))):
        with pytest.raises(AssertionError, match=f"order {order}"):
            mg.check_gradients(lambda t, n, rule=rule: square_with(rule)(t["x"]), args)
    with pytest.raises(ValueError, match="computes in float64"):
        mg.check_gradients(mlp(2, 2), (normal(1, 2),))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mg.grad(tf.sin)(tf.ones(2)), "returns a scalar"),
        (lambda: mg.grad(tf.sin, 1)(1.0), "argnums=1"),
        (lambda: mg.grad(tf.sin, has_aux=True)(1.0), "value, aux"),
        (lambda: mg.grad(3), "Expected a function"),
        (lambda: mg.jvp(tf.sin, c(1.0), c(1.0)), "must be tuples"),
        (lambda: mg.jvp(tf.sin, (tf.ones(2),), (tf.ones(3),)), "shape and dtype"),
        (lambda: mg.per_example_gradients(tf.add, [], tf.ones(2), tf.ones(3)), "first dimension"),
        (lambda: mg.derivatives(tf.sin, tf.ones([1, 2]), "curl"), "kind='curl'"),
        (lambda: mg.derivatives(tf.sin, tf.ones([1, 2]), features=[2]), "axis of 2"),
        (lambda: mg.derivatives(tf.sin, tf.ones([1, 2]), "divergence", features=[0]), "as many"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
