import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.ops.op_table import LONG, ROWS
from tests.support import HALF, STOCK_TAPE, array, assert_close, gradient, normal, relative_error

pytestmark = pytest.mark.quick

every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


def weights_for(y):
    """A positive cotangent that both half dtypes hold exactly, so that long sums grow."""
    return tf.cast(np.random.default_rng(1).integers(4, 9, y.shape) / 8, y.dtype)


def first_order(row, inputs, tape=mg.GradientTape, weights=None):
    with tape() as recording:
        recording.watch(inputs)
        y = row.function(*inputs)
    weights = weights_for(y) if weights is None else tf.cast(weights, y.dtype)
    gradients = recording.gradient(y, inputs, weights, unconnected_gradients="zero")
    return [tf.convert_to_tensor(each) for each in gradients]


def gradient_energy(row, inputs, tape=mg.GradientTape, weights=None):
    """A scalar of the gradient of the squared output, so that linear ops have a second order."""
    squared = type(row)(row.name, lambda *xs: tf.square(row.function(*xs)), row.shapes)
    gradients = first_order(squared, inputs, tape, weights)
    return tf.add_n([tf.reduce_sum(tf.sin(each)) for each in gradients])


def second_order(row, inputs, tape=mg.GradientTape, weights=None):
    with tape() as recording:
        recording.watch(inputs)
        energy = gradient_energy(row, inputs, tape, weights)
    gradients = recording.gradient(energy, inputs, unconnected_gradients="zero")
    return [tf.convert_to_tensor(each) for each in gradients]


def assert_matches_differences(scalar, inputs, gradients):
    step, tolerance = (1e-6, 2e-5) if inputs[0].dtype == tf.float64 else (1e-1, 1e-2)
    random = np.random.default_rng(2)
    for _ in range(2):
        directions = [random.normal(size=x.shape) for x in inputs]
        ahead, behind = (
            float(scalar([x + sign * step * d for x, d in zip(inputs, directions, strict=True)]))
            for sign in (1, -1)
        )
        slope = sum(np.sum(array(g) * d) for g, d in zip(gradients, directions, strict=True))
        assert slope == pytest.approx((ahead - behind) / (2 * step), rel=tolerance, abs=1e-7)


def test_the_table_has_at_least_100_ops():
    assert len({row.name for row in ROWS}) == len(ROWS) >= 100


@every_row
def test_first_order_matches_the_stock_tape_and_finite_differences(row):
    inputs = row.inputs(row.dtype)
    weights = weights_for(row.function(*inputs))
    ours = first_order(row, inputs)
    assert_close(ours, first_order(row, inputs, STOCK_TAPE))
    assert_matches_differences(lambda xs: tf.reduce_sum(row.function(*xs) * weights), inputs, ours)
    for jit in {False, row.xla}:
        compiled = tf.function(
            lambda xs: first_order(row, xs, weights=weights), jit_compile=jit, autograph=False
        )
        assert_close(compiled(inputs), ours)


@pytest.mark.parametrize("row", [row for row in ROWS if row.second_order], ids=lambda row: row.name)
def test_second_order_matches_the_stock_tape_and_finite_differences(row):
    inputs = row.inputs(row.dtype)
    weights = weights_for(row.function(*inputs))
    ours = second_order(row, inputs)
    assert_close(ours, second_order(row, inputs, STOCK_TAPE))
    assert_matches_differences(lambda xs: gradient_energy(row, xs, STOCK_TAPE), inputs, ours)
    compiled = tf.function(lambda xs: second_order(row, xs, weights=weights), autograph=False)
    assert_close(compiled(inputs), ours)


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        pytest.param(row, d, id=f"{row.name}-{d.name}")
        for row in ROWS
        for d in HALF
        if d in row.half
    ],
)
def test_half_precision_with_long_sums_matches_float64(row, dtype):
    inputs = row.inputs(dtype, LONG)
    exact = first_order(row, [tf.cast(x, row.dtype) for x in inputs], STOCK_TAPE)
    for ours, expected in zip(first_order(row, inputs), exact, strict=True):
        assert ours.dtype == dtype
        assert relative_error(ours, expected) < (0.005 if dtype == tf.float16 else 0.03)


@pytest.mark.parametrize("method", ["bicubic", "bilinear", "nearest"])
def test_resizing_has_a_second_order(run_without_xla, method):
    resize = lambda x: tf.image.resize(x, [5, 7], method)
    energy = lambda x: tf.reduce_sum(resize(x) ** 2) / 2
    x, v = normal(1, 3, 3, 1), normal(1, 3, 3, 1, seed=1)
    # The energy is quadratic, so its Hessian times v is its gradient at v.
    expected = gradient(energy, v, tape=STOCK_TAPE)
    assert_close(run_without_xla(lambda x: mg.hvp(energy, (x,), (v,))[0], x), expected, atol=1e-5)


def test_a_backward_kernel_without_a_gradient_raises_instead_of_dropping_a_term():
    energy = lambda x: tf.quantization.fake_quant_with_min_max_args(x) ** 2
    with pytest.raises(LookupError, match="FakeQuantWithMinMaxArgsGradient"):
        gradient(lambda x: gradient(energy, x), normal(2))


def test_cross_entropy_with_labels_that_do_not_sum_to_1(run):
    labels, z = tf.constant([[0.0, 3, 0]]), normal(1, 3)
    loss = lambda z: tf.nn.softmax_cross_entropy_with_logits(labels, z)
    assert_close(run(lambda z: gradient(loss, z), z), 3 * tf.nn.softmax(z) - labels)


def test_a_color_conversion_beside_another_path(run):
    function = lambda x: tf.image.hsv_to_rgb(x) + x
    assert_close(
        run(lambda x: gradient(function, x), tf.constant([0.1, 0.5, 0.8])), [3.4, -0.12, 3.3]
    )


def test_the_gradient_of_a_zoom_is_its_transpose(run_without_xla):
    zoom = keras.layers.RandomZoom((-0.5, -0.5), seed=0)
    function = lambda x: zoom(x, training=True)
    matrix = tf.reshape(function(tf.reshape(tf.eye(36), [36, 6, 6, 1])), [36, 36])
    weights = normal(1, 6, 6, 1)
    found = run_without_xla(lambda x: gradient(lambda x: function(x) * weights, x), weights + 1)
    assert_close(tf.reshape(found, [36]), tf.linalg.matvec(matrix, tf.reshape(weights, [36])))


@pytest.mark.parametrize("function", [tf.math.cumprod, tf.math.cumulative_logsumexp])
@pytest.mark.parametrize("spec", [[None], None])
def test_a_running_result_of_a_length_that_only_a_run_can_tell(function, spec):
    both = lambda x: [gradient(function, x), gradient(lambda x: gradient(function, x) ** 2, x)]
    x = tf.constant([2.0, 0, 3, 0.5, 1])
    assert_close(tf.function(both, [tf.TensorSpec(spec)], autograph=False)(x), both(x))
