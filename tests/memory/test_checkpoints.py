"""`tf.recompute_grad`, `keras.remat` and `RematScope`."""

import concurrent.futures
import contextlib
import functools
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.memory import reading
from tests.support import STOCK_TAPE, assert_close, gradient, normal, values
from tests.training import models

REMAT = tf.recompute_grad


def nth(function, order):
    return function if not order else lambda x: gradient(nth(function, order - 1), x)


@pytest.mark.core
@pytest.mark.quick
@pytest.mark.parametrize("remat", [keras.remat, tf.recompute_grad])
def test_the_gradient_through_dropout_has_the_outputs_mask(run, remat):
    dropout, generator = layers.Dropout(0.5), tf.random.Generator.from_seed(0)
    draws = (
        lambda x: dropout(x, training=True),
        lambda x: tf.nn.dropout(x, 0.5),
        lambda x: x * generator.normal(x.shape),
        lambda x: x * np.random.uniform(size=x.shape).astype("float32"),
    )

    def program(x):
        with mg.GradientTape() as tape:
            tape.watch(x)
            y = remat(
                lambda x: tf.stack(
                    [draw(row) for draw, row in zip(draws, tf.unstack(x), strict=True)]
                )
            )(x)
        return y, tape.gradient(y, x)

    y, slope = run(program, tf.ones([4, 64]))
    assert all(len(np.unique(row)) > 1 for row in y)
    assert_close(slope, y)
    assert dropout.seed_generator.state.numpy()[1] == 1


def test_batch_norm_moves_its_statistics_once(run):
    norm = layers.BatchNormalization(momentum=0.9)
    norm.build((None, 1))
    run(
        lambda x: gradient(lambda x: keras.remat(norm)(x, training=True), x),
        tf.constant([[9.0], [11.0]]),
    )
    assert_close(norm.moving_mean, [1.0])


def test_a_variable_has_the_value_that_was_read(run):
    w = tf.Variable(2.0)

    def block(x):
        y = tf.sin(w * x)
        w.assign(5.0)
        return y

    assert_close(run(lambda x: gradient(REMAT(block), x), tf.constant(1.0)), 2 * np.cos(2))


def test_nested_checkpoints_to_third_order(run):
    inner = REMAT(lambda x: tf.exp(2 * x))
    fourth_power = REMAT(lambda x: tf.square(tf.square(tf.math.log(inner(x)) / 2)))
    orders = lambda x: [nth(fourth_power, order)(x) for order in (1, 2, 3)]
    assert_close(run(orders, tf.constant(1.5)), [4 * 1.5**3, 12 * 1.5**2, 24 * 1.5], rtol=1e-4)


def test_a_custom_gradient_inside_holds_at_second_order(run):
    @tf.custom_gradient
    def tripled_slope(x):
        return tf.identity(x), lambda dy: 3 * dy

    function = REMAT(lambda x: tripled_slope(2 * x) ** 3)
    found = run(lambda x: [nth(function, order)(x) for order in (1, 2)], tf.constant(1.0))
    assert_close(found, [3 * 4 * 6, 6 * 2 * 6 * 6])


def test_what_is_closed_over_passed_by_keyword_or_leaked_has_its_gradient(run):
    def loss(x, closed, keyword):
        leaked = []

        def block(x, absent, scale, training):
            assert absent is None
            assert training is True
            leaked.append(tf.square(x * closed))
            return tf.square(x * scale)

        return REMAT(block)(x, None, scale=keyword, training=True) + leaked[0]

    arguments = map(tf.constant, (1.0, 2.0, 3.0))
    assert_close(run(lambda *xs: gradient(loss, *xs), *arguments), [26, 4, 6])


def test_jacobians_and_forward_mode(run_without_xla):
    w, x = normal(3, 3), normal(3, seed=1)
    block = lambda x: tf.tanh(tf.linalg.matvec(w, tf.tanh(x)))

    def jacobian(function, tape, **options):
        with tape() as recording:
            recording.watch(x)
            y = function(x)
        return recording.jacobian(y, x, **options)

    expected = jacobian(block, STOCK_TAPE)
    for mode in ("forward", "reverse"):
        found = run_without_xla(lambda: jacobian(REMAT(block), mg.GradientTape, mode=mode))  # noqa: B023
        assert_close(found, expected)
    assert_close(
        run_without_xla(lambda: mg.jvp(REMAT(block), (x,), (x,))[1]), expected.numpy() @ x.numpy()
    )


def test_a_tape_inside_a_checkpoint_and_a_stock_tape_around_one(run_without_xla):
    cube, x = REMAT(lambda x: tf.square(x) * x), tf.constant(2.0)
    assert_close(run_without_xla(lambda x: gradient(REMAT(nth(cube, 1)), x), x), 12)
    assert_close(run_without_xla(lambda x: gradient(nth(cube, 1), x, tape=STOCK_TAPE), x), 12)


@pytest.mark.parametrize("traced", ["on the tape", "before it"])
def test_inside_a_called_function_and_its_loop(run, traced):
    noise = keras.random.SeedGenerator(0)
    block = REMAT(lambda x: tf.exp(tf.math.log(x) + keras.random.normal(x.shape, seed=noise)))

    @tf.function(input_signature=[tf.TensorSpec([8])], autograph=False)
    def called(x):
        x = block(x)
        return tf.while_loop(
            lambda i, _: i < 2, lambda i, x: (i + 1, block(x)), (0, x), maximum_iterations=2
        )[1]

    if traced == "before it":
        called.get_concrete_function()

    def program(x):
        with mg.GradientTape() as tape:
            tape.watch(x)
            y = called(x)
        return y, tape.gradient(y, x)

    y, slope = run(program, tf.ones(8))
    assert_close(slope, y, rtol=1e-4)
    assert noise.state.numpy()[1] == 3


def stack(x, remat, depths=(4, 4)):
    """Nested blocks of tanh layers, each in a checkpoint."""
    if not depths:
        return tf.tanh(x @ tf.eye(32))
    for _ in range(depths[0]):
        x = remat(lambda x: stack(x, remat, depths[1:]))(x) if depths[1:] else stack(x, remat, ())
    return x


def step_of(function):
    def step(x):
        with mg.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        reading.mark()
        return tape.gradient(y, x), y

    return step


def test_a_graph_keeps_only_the_inputs_of_the_outermost_checkpoints():
    x = normal(64, 32)
    plain, blocks = (step_of(lambda x, r=r: stack(x, r, (3, 2, 2))) for r in (lambda f: f, REMAT))
    kept = [reading.kept_bytes(step, x) // x.numpy().nbytes for step in (plain, blocks)]
    # The result is read for its shape, and the identity matrices are as large as half an input.
    assert kept[0] >= 12
    assert kept[1] <= kept[0] - 9
    assert_close(
        tf.function(blocks)(x)[0],
        gradient(lambda x: stack(x, lambda f: f, (3, 2, 2)), x, tape=STOCK_TAPE),
    )


@pytest.mark.parametrize("called", [False, True])
def test_xla_does_not_merge_the_second_run_with_the_first(called):
    w = tf.Variable(normal(32, 32))
    block = lambda x: tf.tanh(tf.tanh(x @ w) @ w)
    wrap = tf.function if called else lambda f: f
    count = lambda f: reading.compiled_products(step_of(wrap(lambda x: f(f(x)) @ w)), normal(8, 32))
    assert count(REMAT(block)) == count(block) + 4


def test_an_eager_tape_holds_one_checkpoint_at_a_time():
    x, held = normal(77, 32), []

    def count():
        tensors = (each for each in gc.get_referents(*gc.get_objects()) if type(each) is type(x))
        return len({id(each) for each in tensors if each.shape == x.shape})

    @tf.custom_gradient
    def counting(x):
        return x, lambda dy: held.append(count()) or dy

    for remat in (lambda f: f, REMAT):
        gradient(lambda x: counting(stack(x, remat, (4, 8))), x)  # noqa: B023
    assert held[0] - held[1] >= 32 - 4


MODES = {
    "full": {},
    "activations": {},
    "larger_than": {"output_size_threshold": 12},
    "list_of_layers": {"layer_names": ["norm", "dropout"]},
}


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = layers.Dense(16, "gelu"), layers.BatchNormalization(name="norm")
        self.dropout = layers.Dropout(0.5, seed=1, name="dropout")

    def build(self, shape):
        self.dense.build(shape)
        self.norm.build((None, 16))

    def compute_output_shape(self, shape):
        return (shape[0], 16)

    def call(self, x, training=None):
        x = self.dense(x)
        self.add_loss(tf.reduce_mean(tf.square(x)))
        return self.dropout(self.norm(x, training=training), training=training)


def trained(scope, prepare, **options):
    keras.utils.set_random_seed(0)
    with scope:
        model = keras.Sequential([keras.Input((64,)), Block(), layers.Dense(10)])
    prepare(models.compiled(model, keras.optimizers.SGD(0.1), **options))
    pairs = models.batches(2)
    history = models.fit(model, pairs, validation_data=pairs[0])
    assert history.pop("skipped_steps", [0]) == [0]
    return [*values(model.variables), *history.values(), model.predict_on_batch(pairs[0][0])]


@functools.cache
def plain_run(jit_compile):
    """XLA draws other masks from the same seeds."""
    return trained(contextlib.nullcontext(), lambda model: model, jit_compile=jit_compile)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in MODES),
        ("full", {"jit_compile": True}),
        ("full", {"run_eagerly": True}),
    ],
    ids=str,
)
def test_fit_under_a_remat_scope_is_the_plain_models(mode, options):
    found = trained(keras.RematScope(mode, **MODES[mode]), mg.attach, **options)
    for ours, plain in zip(found, plain_run("jit_compile" in options), strict=True):
        assert_close(np.array(ours), plain, rtol=1e-4, atol=1e-5)


def test_a_stock_tape_on_another_thread_keeps_tensorflows_checkpoints():
    calls = []
    function = REMAT(lambda x: calls.append(1) or x * x)
    with mg.GradientTape(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        slope = pool.submit(gradient, function, tf.constant(3.0), tape=STOCK_TAPE).result()
    assert (float(slope), len(calls)) == (6, 2)
