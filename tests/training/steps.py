"""Training steps of the kinds that people write, as they write them for stock Keras."""

import keras
import tensorflow as tf
from keras import layers, ops

from tests.training.models import LOSS


def network(*sizes, batch_norm=False):
    hidden = [layers.Dense(size, "tanh") for size in sizes[1:-1]]
    hidden += [layers.BatchNormalization()] * batch_norm
    last = layers.Dense(sizes[-1], dtype="float32")
    return keras.Sequential([keras.Input(sizes[:1]), *hidden, last])


def cross_entropy(y, logits):
    return keras.losses.get(LOSS)(y, logits)


def mean_square(x):
    return tf.reduce_mean(tf.square(x))


def minimize(optimizer, loss_function, weights):
    with tf.GradientTape() as tape:
        loss = loss_function()
        scaled = optimizer.scale_loss(loss)
    optimizer.apply_gradients(zip(tape.gradient(scaled, weights), weights, strict=True))
    return loss


class Classifier(keras.Model):
    """It keeps no tracker: its logs are the last batch's own."""

    def __init__(self, batch_norm=True):
        super().__init__()
        self.network = network(64, 16, 10, batch_norm=batch_norm)
        self.built = True

    def call(self, x, training=False):
        return self.network(x, training=training)

    def loss_on(self, x, y):
        return cross_entropy(y, self(x, training=True))

    def train_step(self, data):
        loss = minimize(self.optimizer, lambda: self.loss_on(*data[:2]), self.trainable_weights)
        return {"loss": loss, "root": tf.sqrt(loss)}


class Decorated(Classifier):
    @tf.function
    def train_step(self, data):
        loss = minimize(self.optimizer, lambda: self.loss_on(*data[:2]), self.trainable_weights)
        if loss > 100:  # Needs AutoGraph.
            loss = tf.constant(100.0)
        return {"loss": loss, "root": tf.sqrt(loss)}


class GAN(keras.Model):
    """As in Keras's examples: plain optimizers, and logs that aren't named after their trackers."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic = network(4, 16, 64, batch_norm=True), network(64, 16, 1)
        self.seeds = keras.random.SeedGenerator(0)
        self.trackers = [keras.metrics.Mean(name=name) for name in ("critic", "generator")]
        self.built = True

    def compile(self, critic_optimizer, generator_optimizer, **options):
        super().compile(**options)
        self.critic_optimizer, self.generator_optimizer = critic_optimizer, generator_optimizer

    def scores_of_fakes(self, count):
        noise = keras.random.normal((count, 4), seed=self.seeds)
        return self.critic(self.generator(noise, training=True))

    def train_step(self, data):
        real, count = data[0], tf.shape(data[0])[0]
        # The generator goes first, so that a bad batch shows only after one update has been made.
        generator_loss = minimize(
            self.generator_optimizer,
            lambda: mean_square(self.scores_of_fakes(count) - 1),
            self.generator.trainable_weights,
        )
        critic_loss = minimize(
            self.critic_optimizer,
            lambda: mean_square(self.scores_of_fakes(count)) + self.loss_on_real(real),
            self.critic.trainable_weights,
        )
        for tracker, loss in zip(self.trackers, (critic_loss, generator_loss), strict=True):
            tracker.update_state(loss)
        return {"d_loss": self.trackers[0].result(), "g_loss": self.trackers[1].result()}

    def loss_on_real(self, real):
        # Weighted by brightness, so that an outlier isn't tamed by the critic's tanh.
        return tf.reduce_mean(tf.square(self.critic(real) - 1) * (0.7 + real))


class Tracked(keras.Model):
    """Minimizes `loss_on`, and logs its running mean."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)
        self.seeds, self.tracker = keras.random.SeedGenerator(0), keras.metrics.Mean(name="mean")
        self.built = True

    def noise_like(self, x):
        return keras.random.normal(tf.shape(x), seed=self.seeds)

    def update(self, x, y):
        return minimize(self.optimizer, lambda: self.loss_on(x, y), self.trainable_weights)

    def train_step(self, data):
        self.tracker.update_state(self.update(*data[:2]))
        return {"loss": self.tracker.result()}


class VAE(Tracked):
    def __init__(self):
        super().__init__(encoder=network(64, 16, 8), decoder=network(4, 16, 64))

    def loss_on(self, x, y):
        mean, log_variance = tf.split(self.encoder(x), 2, 1)
        z = mean + tf.exp(log_variance / 2) * self.noise_like(mean)
        error = tf.nn.sigmoid_cross_entropy_with_logits(x, self.decoder(z))
        divergence = (mean**2 + tf.exp(log_variance) - 1 - log_variance) / 2
        return tf.reduce_mean(tf.reduce_sum(error, 1) + tf.reduce_sum(divergence, 1)) / 64


class Diffusion(Tracked):
    """It draws from a `tf.random.Generator`, and keeps an average that changes after the update."""

    def __init__(self):
        super().__init__(denoiser=network(64, 32, 64), average=network(64, 32, 64))
        self.average.trainable = False
        self.random = tf.random.Generator.from_seed(0)

    def loss_on(self, x, y):
        angle, noise = self.random.uniform([tf.shape(x)[0], 1]), self.random.normal(tf.shape(x))
        return mean_square(self.denoiser(tf.cos(angle) * x + tf.sin(angle) * noise) - noise)

    def update(self, x, y):
        loss = super().update(x, y)
        for weight, average in zip(self.denoiser.weights, self.average.weights, strict=True):
            average.assign(0.9 * average + 0.1 * weight)
        return loss


class Contrastive(Tracked):
    """With a queue of negatives in a bare variable, as in momentum contrast."""

    def __init__(self):
        super().__init__(encoder=network(64, 16, 8, batch_norm=True))
        self.queue = tf.Variable(tf.eye(32, 8), trainable=False)

    def loss_on(self, x, y):
        views = (self.encoder(x + 0.1 * self.noise_like(x), training=True) for _ in range(2))
        query, key = (tf.math.l2_normalize(view, 1) for view in views)
        logits = tf.matmul(query, tf.concat([key, self.queue], 0), transpose_b=True) / 0.5
        self.queue.assign(tf.concat([tf.stop_gradient(key), self.queue], 0)[:32])
        return cross_entropy(tf.range(tf.shape(x)[0]), logits)


class Distillation(Tracked):
    def __init__(self):
        super().__init__(teacher=network(64, 32, 10), student=network(64, 8, 10))
        self.teacher.trainable = False

    def loss_on(self, x, y):
        taught, learned = self.teacher(x), self.student(x, training=True)
        soft = keras.losses.KLDivergence()(ops.softmax(taught / 2), ops.softmax(learned / 2))
        return 0.5 * cross_entropy(y, learned) + 2 * soft


class Supervised(Tracked):
    def __init__(self):
        super().__init__(network=network(64, 16, 10))

    def loss_on(self, x, y):
        return cross_entropy(y, self.network(x, training=True))

    def scaled_gradients(self, x, y):
        with tf.GradientTape() as tape:
            loss = self.loss_on(x, y)
            scaled = self.optimizer.scale_loss(loss)
        return loss, tape.gradient(scaled, self.trainable_weights)


class Clipping(Supervised):
    """The threshold is scaled like the loss, so that it is right on stock too."""

    def update(self, x, y):
        loss, gradients = self.scaled_gradients(x, y)
        clipped, _ = tf.clip_by_global_norm(gradients, self.optimizer.scale_loss(tf.constant(0.5)))
        self.optimizer.apply(clipped, self.trainable_weights)
        return loss


class Accumulation(Supervised):
    def __init__(self):
        super().__init__()
        self.count = tf.Variable(0, trainable=False, dtype="int64")
        self.sums = [tf.Variable(tf.zeros_like(w), trainable=False) for w in self.trainable_weights]

    def compile(self, *args, **options):
        super().compile(*args, **options)
        self.optimizer.build(self.trainable_weights)

    def apply_sums(self):
        self.optimizer.apply([each / 2 for each in self.sums], self.trainable_weights)
        for each in self.sums:
            each.assign(tf.zeros_like(each))

    def update(self, x, y):
        loss, gradients = self.scaled_gradients(x, y)
        for each, gradient in zip(self.sums, gradients, strict=True):
            each.assign_add(gradient)
        tf.cond(self.count.assign_add(1) % 2 == 0, self.apply_sums, lambda: None)
        return loss


class SharpnessAware(Supervised):
    def update(self, x, y):
        loss, gradients = self.scaled_gradients(x, y)
        steps = [0.05 * each / tf.linalg.global_norm(gradients) for each in gradients]
        for weight, step in zip(self.trainable_weights, steps, strict=True):
            weight.assign_add(step)
        _, gradients = self.scaled_gradients(x, y)
        for weight, step in zip(self.trainable_weights, steps, strict=True):
            weight.assign_sub(step)
        self.optimizer.apply(gradients, self.trainable_weights)
        return loss


class MetaLearning(Supervised):
    def loss_with(self, weights, x, y):
        return cross_entropy(y, self.network.stateless_call(weights, [], x)[0])

    def loss_on(self, x, y):
        weights = [tf.convert_to_tensor(weight) for weight in self.trainable_weights]
        with tf.GradientTape() as tape:
            tape.watch(weights)
            support = self.loss_with(weights, x[:8], y[:8])
        gradients = tape.gradient(support, weights)
        adapted = [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)]
        return self.loss_with(adapted, x[8:], y[8:])


class Twice(Supervised):
    """One optimizer, applied to each half of the batch in turn."""

    def update(self, x, y):
        half = tf.shape(x)[0] // 2
        return super().update(x[:half], y[:half]) + super().update(x[half:], y[half:])


STEPS = [
    *(Classifier, Decorated, GAN, VAE, Diffusion, Contrastive, Distillation),
    *(Clipping, Accumulation, SharpnessAware, MetaLearning, Twice),
]


def sgd():
    return keras.optimizers.SGD(0.1, 0.9)


def gentle_sgd():
    return keras.optimizers.SGD(0.01, 0.9)


def built(cls, policy, optimizer=None, **options):
    """A seeded, compiled model. `optimizer` makes each of its optimizers."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    model = cls()
    count, usual = (2, gentle_sgd) if issubclass(cls, GAN) else (1, sgd)
    model.compile(*((optimizer or usual)() for _ in range(count)), **options)
    return model


def everything(model):
    """The value of each variable that a skipped step must leave alone."""
    found = [*model.variables, *model.metrics_variables]
    for _, value in sorted(vars(model).items()):
        if isinstance(value, keras.optimizers.Optimizer):
            found += getattr(value, "inner_optimizer", value).variables
        members = value if isinstance(value, list) else [getattr(value, "state", value)]
        found += [each for each in members if isinstance(each, tf.Variable)]
    return [each.numpy() for each in found]
