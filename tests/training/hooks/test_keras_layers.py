import functools
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from mixedgrad import GradientTape
from mixedgrad._jacobians import forward_mode
from mixedgrad._jacobians.linearization import Linearization
from mixedgrad._sources import Leaf
from mixedgrad._tape.gradient_tape import record_of
from mixedgrad._tf.runtime import stock_tape_is_recording
from tests.support import array, normal
from tests.training.layer_table import FLOAT32_ONLY, USES, WITHOUT_A_GRADIENT, WITHOUT_XLA
from tests.training.one_step import LIMITS, gradients_of_one_step, worst_error

PARTS = 6  # Each is one model, with a branch for each layer.


def without_ties(shape, dtype):
    """Numbers from 1/8 to 1 that bfloat16 holds exactly, and that repeat only after 384 places."""
    exact = np.outer(2.0 ** np.arange(-10, -7), np.arange(128, 256)).ravel()
    return tf.constant(np.resize(np.random.permutation(exact), shape), dtype)


class Branch(keras.Layer):
    """A layer behind trainable inputs, whose gradients are the layer's by its inputs."""

    def __init__(self, use, policy):
        super().__init__(dtype=policy)
        keras.config.set_dtype_policy(
            "float32" if policy in FLOAT32_ONLY.get(use.name, ()) else policy
        )
        self.use, self.listed, self.layer = use.name, use.listed, use.build()
        self.inner = [  # So that Keras tracks a layer that a function holds.
            c.cell_contents
            for c in getattr(self.layer, "__closure__", None) or ()
            if isinstance(c.cell_contents, keras.Layer)
        ]
        self.given = [self.add_weight((4, *shape), without_ties) for shape in use.shapes]

    def call(self, x, training=False):
        inputs = [keras.ops.cast(each, x.dtype) for each in self.given]
        result = self.layer(inputs) if self.listed else self.layer(*inputs)
        # Some layers end the path on purpose. This leaves them a gradient to compare.
        bypass = keras.ops.cast(keras.ops.mean(inputs[0]), "float32")
        return keras.ops.reshape(keras.ops.cast(result, "float32"), (4, -1)) + bypass


def transposed_warp(warp, images, cotangent, **options):
    """From the warp's matrix, which is what it makes of one lit pixel after another."""
    count, height, width, _ = images.shape
    lit = tf.tile(tf.reshape(tf.eye(height * width), [1, height, width, -1]), [count, 1, 1, 1])
    matrix = warp(images=lit, **options | {"fill_value": 0.0})
    return tf.reshape(
        tf.einsum("bijp,bijc->bpc", matrix, tf.cast(cotangent, "float32")), images.shape
    )


def colors_by_differences(convert, images, cotangent):
    hsv, wide = (tf.cast(each, "float64") for each in (images, cotangent))
    moved = lambda step: tf.reduce_sum(convert(hsv + step) * wide, -1)
    return tf.stack([(moved(step) - moved(-step)) / 2e-7 for step in 1e-7 * np.eye(3)], -1)


def in_float32(convert, images, cotangent):
    with tf.GradientTape() as tape:
        tape.watch(wide := tf.cast(images, "float32"))
        converted = convert(wide)
    return tape.gradient(converted, wide, tf.cast(cotangent, "float32"))


@pytest.fixture
def mended_stock(monkeypatch):
    """Gives the stock tape, and only it, the rules that it has wrong, lacks, or overflows in."""

    def mended(op, rule, images, **options):
        @tf.custom_gradient
        def call(x):
            return op(images=x, **options), lambda dy: tf.cast(rule(op, x, dy, **options), x.dtype)

        return call(images) if stock_tape_is_recording() else op(images=images, **options)

    for module, name, rule in (
        (tf.raw_ops, "ImageProjectiveTransformV3", transposed_warp),
        (tf.image, "hsv_to_rgb", colors_by_differences),
        (tf.image, "rgb_to_hsv", in_float32),
    ):
        monkeypatch.setattr(module, name, functools.partial(mended, getattr(module, name), rule))


def errors(uses, policy, jit_compile):
    def build(own):
        x, branches = keras.Input((1,), batch_size=4), [Branch(use, own) for use in uses]
        keras.config.set_dtype_policy(own)
        return keras.Model(x, keras.ops.concatenate([branch(x) for branch in branches], 1))

    zeros = lambda _: np.zeros((4, 1), "float32")
    model, exact, ours = gradients_of_one_step(build, policy, zeros, jit_compile=jit_compile)
    branches = [each for each in model.layers if isinstance(each, Branch)]
    return {each.use: worst_error(each.trainable_weights, exact, ours) for each in branches}


def test_the_table_has_every_built_in_layer():
    classes = {c for c in vars(keras.layers).values() if inspect.isclass(c)}
    known = [*WITHOUT_A_GRADIENT, *(use.name for use in USES)]
    listed = {getattr(keras.layers, name, None) for name in known}
    assert {each for each in classes if issubclass(each, keras.Layer)} <= listed


@pytest.mark.cells
@pytest.mark.each_once
@pytest.mark.parametrize("part", [*range(PARTS), "without XLA"])
@pytest.mark.parametrize("policy", LIMITS)
@pytest.mark.usefixtures("mended_stock")
def test_a_step_matches_float32(policy, part):
    compiled = part != "without XLA"
    uses = [use for use in USES if (use.name not in WITHOUT_XLA) == compiled]
    found = errors(uses[part::PARTS] if compiled else uses, policy, compiled)
    assert {name: error for name, error in found.items() if not error < LIMITS[policy]} == {}


@pytest.mark.cells
@pytest.mark.parametrize("use", USES, ids=lambda use: use.name)
def test_every_layer_has_forward_rules_that_are_its_pullbacks_transpose(use):
    layer, inputs = use.build(), [tf.random.uniform((2, *shape), 0.125, 1) for shape in use.shapes]
    with GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        y = layer(inputs) if use.listed else layer(*inputs)
    linear = Linearization.of(record_of(tape), [Leaf.of(y)], list(map(Leaf.of, inputs)))
    assert forward_mode.without_rule(linear.steps) is None
    u, directions = normal(*y.shape), [normal(*x.shape, seed=1) for x in inputs]
    dot = lambda a, b: 0 if a is None else np.sum(array(a) * array(b))
    expected = sum(map(dot, linear.pull_back(u), directions))
    assert dot(linear.push_forward(*directions)[0], u) == pytest.approx(expected, 1e-3, 1e-4)
