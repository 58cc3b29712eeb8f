"""Programs written for the stock tape, unchanged, under `install`."""

import contextlib

import keras
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close, digits, mlp


class Autoencoder(keras.Model):
    """Variational, with its own step, metrics and random state."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(64, 16, 8), mlp(4, 16, 64)
        self.seeds, self.bound = keras.random.SeedGenerator(0), keras.metrics.Mean(name="bound")

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = tf.split(tf.cast(self.encoder(x), "float32"), 2, 1)
            z = mean + tf.exp(log_variance / 2) * keras.random.normal(
                tf.shape(mean), seed=self.seeds
            )
            error = tf.nn.sigmoid_cross_entropy_with_logits(x, tf.cast(self.decoder(z), "float32"))
            divergence = (mean**2 + tf.exp(log_variance) - 1 - log_variance) / 2
            loss = tf.reduce_mean(tf.reduce_sum(error, 1) + tf.reduce_sum(divergence, 1))
            scaled = self.optimizer.scale_loss(loss / 64)
        self.optimizer.apply_gradients(
            zip(tape.gradient(scaled, self.trainable_weights), self.trainable_weights, strict=True)
        )
        self.bound.update_state(loss)
        return {"bound": self.bound.result()}


def variational_autoencoder():
    model = Autoencoder()
    model.compile(keras.optimizers.Adam(0.01))
    return model.fit(digits(200)[0], epochs=3, verbose=0, shuffle=False).history["bound"]


class Distiller(keras.Model):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = mlp(64, 32, 10), mlp(64, 8, 10)
        self.teacher.trainable = False

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        soft = [
            keras.ops.softmax(keras.ops.cast(z, "float32") / 2) for z in (self.teacher(x), y_pred)
        ]
        return keras.losses.KLDivergence()(*soft)


def distillation():
    model = Distiller()
    model.compile(keras.optimizers.Adam(0.01))
    return model.fit(*digits(200), epochs=3, verbose=0, shuffle=False).history["loss"]


def maml():
    model, optimizer = mlp(64, 8, 10), keras.optimizers.SGD(0.2)
    x, y = digits(64)

    def loss(weights, rows):
        logits, _ = model.stateless_call(weights, [], x[rows])
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y[rows], logits)

    @tf.function
    def step():
        with tf.GradientTape() as outer:
            weights = [w.value for w in model.trainable_weights]
            for _ in range(2):
                with tf.GradientTape() as inner:
                    inner.watch(weights)
                    support = loss(weights, slice(32))
                weights = [
                    w - 0.1 * g
                    for w, g in zip(weights, inner.gradient(support, weights), strict=True)
                ]
            query = loss(weights, slice(32, 64))
        optimizer.apply(outer.gradient(query, model.trainable_weights), model.trainable_weights)
        return query

    return [float(step()) for _ in range(3)]


@pytest.mark.each_once
@pytest.mark.slow
@pytest.mark.parametrize("program", [variational_autoencoder, distillation, maml])
@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-4), ("mixed_float16", 0.02)])
def test_it_learns_as_it_does_on_the_stock_tape(program, policy, tolerance):
    def losses(context):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(policy)
        with context:
            return program()

    ours = losses(mg.install())
    assert ours[-1] < ours[0]
    assert_close(ours, losses(contextlib.nullcontext()), rtol=tolerance)
