"""Steps that read the loss scale, and may or may not scale their loss by it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg

SCALE = 2.0**15
# The ways to come by the scale.
READINGS = {
    "variable": lambda optimizer: tf.convert_to_tensor(optimizer.dynamic_scale),
    "stopped": lambda optimizer: tf.stop_gradient(tf.cast(optimizer.dynamic_scale, "float32")),
    "number": lambda optimizer: optimizer.initial_scale,
    "scale_loss": lambda optimizer: optimizer.scale_loss(1.0),
}
# From each example's loss and the scale, to the tape's target and its cotangent.
SCALED = {
    "product": lambda losses, scale: (tf.reduce_mean(losses) * scale, None),
    "before the mean": lambda losses, scale: (tf.reduce_mean(scale * losses), None),
    "by halves": lambda losses, scale: (losses[0] * scale / 2 + losses[1] * scale / 2, None),
    "quotient": lambda losses, scale: (tf.reduce_mean(losses) / (1 / scale), None),
    "cotangent": lambda losses, scale: (tf.reduce_mean(losses), tf.convert_to_tensor(scale)),
}
UNSCALED = {
    "mean": lambda losses, scale: (tf.reduce_mean(losses), None),
    "sum": lambda losses, scale: (tf.reduce_sum(losses) * 0.5, None),
}


class Line(keras.Model):
    """The loss is (w - 1)², so one step of SGD at a rate of 1/4 takes w from 0 to 1/2."""

    def __init__(self, read, target, *, afterwards=lambda gradient, scale: gradient, eager=False):
        super().__init__(dtype="mixed_float16")
        self.read, self.target, self.afterwards = read, target, afterwards
        self.w, self.built = self.add_weight((), "zeros"), True
        self.seen = keras.metrics.Mean("seen")
        mg.attach(self).compile(keras.optimizers.SGD(0.25), run_eagerly=eager, jit_compile=False)

    def train_step(self, data):
        scale = self.read(self.optimizer)
        self.seen.update_state(scale)
        with tf.GradientTape() as tape:
            target, cotangent = self.target(tf.square(self.w * data[0] - 1), scale)
        gradient = self.afterwards(tape.gradient(target, self.w, cotangent), scale)
        self.optimizer.apply([gradient], [self.w])
        return {"seen": self.seen.result()}

    def after_a_step(self):
        self.train_on_batch(np.ones(2, "float32"))
        return float(self.w)


both_ways = pytest.mark.parametrize("eager", [False, True], ids=["graph", "eager"])


@pytest.mark.each_once
@pytest.mark.core
@pytest.mark.quick
@both_ways
@pytest.mark.parametrize("read", READINGS)
def test_a_step_that_only_logs_the_scale_learns(read, eager):
    assert Line(READINGS[read], UNSCALED["mean"], eager=eager).after_a_step() == 0.5


@pytest.mark.shortcut
def test_random_steps_all_make_the_same_update(seed):
    random, targets = np.random.default_rng(seed), SCALED | UNSCALED
    for name in targets:
        read, eager = random.choice(list(READINGS)), bool(random.integers(2))
        found = Line(READINGS[read], targets[name], eager=eager).after_a_step()
        assert (found, name, read, eager) == (0.5, name, read, eager)


@both_ways
def test_a_scale_that_was_read_before_the_step(eager):
    assert Line(lambda _: SCALE, SCALED["product"], eager=eager).after_a_step() == 0.5


@both_ways
def test_a_copy_of_the_scale_in_another_variable(eager):
    copy = tf.Variable(1.0, trainable=False)

    def read(optimizer):
        copy.assign(optimizer.dynamic_scale)
        return tf.convert_to_tensor(copy)

    assert Line(read, SCALED["product"], eager=eager).after_a_step() == 0.5


def in_a_called_function(losses, scale):
    return tf.function(lambda x: tf.reduce_mean(x) * scale, autograph=False)(losses), None


@both_ways
@pytest.mark.parametrize(
    ("target", "afterwards", "assumed", "expected"),
    [
        (lambda losses, scale: (tf.reduce_sum(losses) * (scale / 2), None), None, "does", 0.5),
        (in_a_called_function, None, "does", 0.5),
        (UNSCALED["mean"], lambda gradient, scale: gradient * scale, "does", 0.5),
        (lambda losses, scale: (tf.reduce_mean(losses) * 4, None), None, "doesn't", 2),
    ],
    ids=["a share of the scale", "hidden", "the gradient is scaled", "a weight of 4"],
)
def test_where_the_truth_cannot_be_known_a_warning_gives_the_fix(
    target, afterwards, assumed, expected, eager
):
    options = {} if afterwards is None else {"afterwards": afterwards}
    with pytest.warns(UserWarning, match=f"assumes that the step {assumed}\\. .*scale_loss"):
        assert Line(READINGS["number"], target, eager=eager, **options).after_a_step() == expected


def test_a_graph_leaves_no_doubt_about_a_weighted_loss():
    weighted = lambda losses, scale: (tf.reduce_mean(losses) * 4, None)
    assert Line(READINGS["variable"], weighted).after_a_step() == 2


@pytest.mark.core
@both_ways
def test_two_optimizers_of_which_one_scales(eager):
    class Pair(keras.Model):
        def train_step(self, x):
            for w, optimizer in zip(self.weights, self.pair, strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.square(w - 1)
                    loss = optimizer.scale_loss(loss) if optimizer is self.pair[0] else loss
                optimizer.apply(tape.gradient(loss, [w]), [w])
            return {}

    model = Pair()
    model.a, model.b, model.built = (
        model.add_weight((), "zeros"),
        model.add_weight((), "zeros"),
        True,
    )
    model.pair = [mg.LossScaleOptimizer(keras.optimizers.SGD(0.25)) for _ in range(2)]
    mg.attach(model).compile(None, run_eagerly=eager)
    model.train_on_batch(np.ones(1))
    assert model.get_weights() == [0.5, 0.5]
