import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accuracy
from benchmarks.emulation import EmulatedStockTape
from tests.support import HALF, STOCK_TAPE, array, assert_close, gradient, mlp, normal

pytestmark = pytest.mark.quick

both_dtypes = pytest.mark.parametrize("dtype", HALF, ids=lambda dtype: dtype.name)


def loop_sum(x, n):
    body = lambda i, total: (i + 1, total + x)
    return tf.while_loop(lambda i, _: i < n, body, (0, tf.zeros_like(x)), maximum_iterations=n)[1]


SUMS = {
    "add": lambda x, n: tf.zeros([n, 2], x.dtype) + x,
    "bias_add": lambda x, n: tf.nn.bias_add(tf.zeros([n, 2], x.dtype), x),
    "broadcast_to": lambda x, n: tf.broadcast_to(x, [n, 2]),
    "tile": lambda x, n: tf.tile(x, [n]),
    "repeat": lambda x, n: tf.repeat(x, n),
    "where": lambda x, n: tf.where(tf.ones([n, 2], "bool"), x, 0),
    "einsum": lambda x, n: tf.einsum("ab,b->ab", tf.ones([n, 2], x.dtype), x),
    "matmul": lambda x, n: tf.ones([n, 2], x.dtype) @ x[:, None],
    "gather": lambda x, n: tf.gather(x, [0, 1] * n),
    "gather_nd": lambda x, n: tf.gather_nd(x, [[0], [1]] * n),
    "cumsum": lambda x, n: tf.cumsum(tf.pad(x[None], [[0, n - 1], [0, 0]])),
    "loop": loop_sum,
    "map_fn": lambda x, n: tf.map_fn(lambda row: row + x, tf.zeros([n, 2], x.dtype)),
    "branch": lambda x, n: tf.cond(
        x[0] > 0, lambda: tf.tile(x, [n]), lambda: tf.zeros(2 * n, x.dtype)
    ),
    "function": lambda x, n: tf.function(loop_sum, autograph=False)(x, n),
}


@pytest.mark.core
@both_dtypes
@pytest.mark.parametrize("name", SUMS)
def test_long_sums_of_ones_are_right(run, name, dtype):
    n = 5000 if dtype == tf.float16 else 1000
    result = run(
        lambda x: tf.convert_to_tensor(gradient(lambda x: SUMS[name](x, n), x)), tf.ones(2, dtype)
    )
    assert result.dtype == dtype
    assert_close(result, [n, n], rtol=0.005)


def test_a_bfloat16_dense_bias_over_1000_rows(run):
    model = mlp(4, 2, dtype="mixed_bfloat16")
    bias = model.layers[0].bias
    assert_close(run(lambda x: gradient(lambda _: model(x), bias), normal(1000, 4)), [1000, 1000])


@both_dtypes
def test_a_half_variables_sparse_gradient_is_summed_before_it_is_rounded(run_without_xla, dtype):
    table = tf.Variable(tf.ones([3, 1], dtype))
    result = run_without_xla(lambda: gradient(lambda t: tf.gather(t, [2, 0] + [2] * 999), table))
    assert isinstance(result, tf.IndexedSlices)
    assert_close(result, [[1], [0], [1000]])


@both_dtypes
def test_fan_in_of_5000_products(dtype):
    tenth = tf.constant(0.1, dtype)
    result = gradient(lambda x: [x * tenth for _ in range(5000)], tf.ones([], dtype))
    assert_close(result, 500, rtol=0.005)


def test_the_mean_of_more_elements_than_float16_can_count(run):
    result = run(
        lambda x: gradient(lambda x: tf.reduce_mean(x) * 1024, x), tf.ones(65536, "float16")
    )
    assert_close(result, np.full(65536, 1 / 64))


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (tf.tanh, [5.0], 1 / np.cosh(5) ** 2),
        (tf.sigmoid, [9.0], np.exp(-9) / (1 + np.exp(-9)) ** 2),
        (tf.nn.elu, [-9.0], np.exp(-9)),
        (
            lambda x: tf.nn.softmax(tf.pad(x, [[0, 1]]))[0],
            [9.0],
            np.exp(-9) / (1 + np.exp(-9)) ** 2,
        ),
    ],
)
def test_saturated_activations_keep_their_slope(run, function, x, slope):
    assert_close(run(lambda x: gradient(function, x), tf.constant(x, "float16")), [slope], 2e-3, 0)


def two_tiny_layers():
    tiny = keras.initializers.Constant(1e-4)
    dense = [
        keras.layers.Dense(1, use_bias=False, kernel_initializer=tiny, dtype="mixed_float16")
        for _ in range(2)
    ]
    return keras.Sequential([keras.Input((1,)), *dense])


@pytest.mark.usefixtures("kernels")
def test_an_inner_gradient_below_float16s_range_and_its_penalty(run):
    model = two_tiny_layers()

    def program(x):
        with mg.GradientTape() as outer:
            inner = gradient(model, x)
            penalty = (tf.norm(inner) - 1) ** 2
        return inner, outer.gradient(penalty, model.trainable_weights)

    inner, by_weights = run(program, tf.ones([1, 1]))
    assert_close(inner, [[1e-8]], 2e-3, 0)
    assert_close(tf.stack(by_weights), [[[-2e-4]]] * 2, 2e-3, 0)


@pytest.mark.usefixtures("kernels")
def test_without_rescaling_a_tiny_cotangent_underflows():
    model = two_tiny_layers()
    result = gradient(
        lambda x: tf.cast(model(x), "float32") * 1e-4,
        tf.ones([1, 1]),
        tape=lambda: mg.GradientTape(rescale=False),
    )
    assert float(result[0, 0]) == 0


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("size", [2.0**-19, 1.0, 2.0**40])
def test_a_filter_gradient_of_131072_terms_does_not_overflow(size):
    kernel, x = tf.ones([1, 1, 8, 8]), tf.ones([32, 64, 64, 8], "float16")
    convolve = lambda k: (
        tf.cast(tf.nn.conv2d(x, tf.cast(k, "float16"), 1, "SAME"), "float32") * size
    )
    assert_close(gradient(convolve, kernel), np.full(kernel.shape, 131072 * size), 0.01)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_true_inf_or_nan_reaches_the_weights(run, bad):
    model = mlp(3, 4, 2, dtype="mixed_float16")
    loss = lambda x: tf.cast(model(x), "float32") * [1, bad]
    result = run(lambda x: gradient(lambda _: loss(x), model.weights[0]), normal(5, 3))
    assert not np.isfinite(result).any()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rescaling_changes_nothing_in_full_precision(dtype):
    model, x = mlp(3, 4, 2, dtype=dtype), normal(5, 3, dtype=dtype)
    on, off = (
        gradient(model, x, tape=lambda f=flag: mg.GradientTape(rescale=f)) for flag in (True, False)
    )
    np.testing.assert_array_equal(on, off)


@pytest.mark.usefixtures("kernels")
def test_a_clipping_rule_gets_the_true_cotangent(run):
    @tf.custom_gradient
    def clipped(x):
        return tf.identity(x), lambda dy: tf.clip_by_value(dy, -0.5, 0.5)

    weights = tf.constant([[0.25], [4]], "float16")
    assert_close(
        run(lambda x: gradient(lambda x: clipped(x) @ weights, x), tf.ones([1, 2], "float16")),
        [[0.25, 0.5]],
    )


@pytest.mark.usefixtures("kernels")
def test_a_stock_tape_can_follow_our_float16_backward_pass():
    half, full = mlp(3, 8, 1, dtype="mixed_float16"), mlp(3, 8, 1)
    full.set_weights(half.get_weights())
    x = normal(4, 3)
    ours, expected = (
        gradient(lambda x, m=m: gradient(m, x) ** 2, x, tape=STOCK_TAPE) for m in (half, full)
    )
    assert_close(ours, expected, atol=2e-3)


def test_tiny_cotangents_survive_a_recurrent_loop_at_second_order(run):
    def model(dtype):
        lstm = keras.layers.LSTM(4, return_sequences=True, dtype=dtype)
        return keras.Sequential([keras.Input((6, 2)), lstm])

    def penalty_gradient(model, x):
        tiny = lambda x: tf.cast(model(x), "float32") * 1e-9
        return gradient(lambda _: gradient(tiny, x) ** 2, model.weights[0]) * 1e18

    half, full, x = model("mixed_float16"), model("float32"), normal(3, 6, 2)
    full.set_weights(half.get_weights())
    expected = array(penalty_gradient(full, x))
    assert_close(
        run(lambda x: penalty_gradient(half, x), x), expected, atol=0.01 * np.abs(expected).max()
    )


LIMITS = {("floor", "float16"): 0.005, ("float64", "float16"): 0.01}
problem_for = functools.lru_cache(2)(accuracy.Problem)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "dtype"),
    [pytest.param(c, d, id=f"{c.name}-{d}") for c in accuracy.CASES for d in c.dtypes],
)
def test_weight_gradients_of_whole_models(case, dtype):
    problem = accuracy.Problem(case, dtype)
    function = problem.function(mg.GradientTape)
    xla = "ReLU" not in case.name  # XLA rounds the forward pass elsewhere, and flips other ReLUs.
    compiled = tf.function(function, autograph=False, jit_compile=xla)
    for run in [compiled] if "LSTM" in case.name else [function, compiled]:
        for scale in (1.0, 2.0**20) if dtype == "float16" else (1.0,):
            gradients = run(tf.constant(scale))
            assert problem.errors(gradients).max() < LIMITS.get((case.reference, dtype), 0.03)
            assert problem.stray_share(gradients) < 0.001


def test_a_tiny_cotangent_crosses_a_called_function_unrounded(run):
    double = tf.function(lambda x: 2 * x, autograph=False)

    def function(x):
        return tf.cast(double(tf.cast(x, "float16")), "float32") * 1e-12

    assert_close(run(lambda x: gradient(function, x), tf.ones(1)), [2e-12], atol=0)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("case", "dtype", "xla"),
    [
        pytest.param(case, dtype, xla, id=f"{case.name}-{dtype}-{'xla' if xla else 'graph'}")
        for case in accuracy.CASES
        for dtype in case.dtypes
        for xla in ((True, False) if dtype == "float16" else (True,))
    ],
)
def test_weight_gradients_of_whole_models_on_a_gpus_kernels(case, dtype, xla):
    problem = problem_for(case, dtype)
    ours = problem.our_errors("emulated", xla=xla).max()
    assert ours < (0.005 if dtype == "float16" else 0.03)
    assert ours < 2 * problem.stock_errors(STOCK_TAPE if xla else EmulatedStockTape, xla=xla).max()
    if "sigmoid" in case.name:
        assert ours < 0.0024


@pytest.mark.parametrize(
    "extreme",
    [
        lambda x: tf.reduce_max(x, 0),
        lambda x: tf.reduce_min(x, 0),
        lambda x: tf.math.unsorted_segment_max(x, tf.zeros(16, tf.int32), 1),
    ],
    ids=["max", "min", "segment max"],
)
def test_an_extreme_of_values_whose_rounding_xla_skips_is_found(extreme):
    def slope(x):
        return gradient(lambda x: extreme(x * 0.3 + 1), x)

    found = tf.function(slope, jit_compile=True, autograph=False)(normal(16, 8, dtype=tf.bfloat16))
    assert_close(array(found).sum(0), np.full(8, 0.3), rtol=0.02)
