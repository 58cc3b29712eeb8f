"""Runs tf_keras and TensorFlow Probability as they are, then with no stock tape to be had."""

import tests.conftest  # noqa: F401 (the same TensorFlow settings as the tests)

# isort: split
from unittest import mock

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from tensorflow.python import pywrap_tfe

import mixedgrad as mg
from tests.support import assert_close, digits


def keras_2(policy):
    tf_keras.mixed_precision.set_global_policy(policy)
    stack = [tf_keras.layers.Dense(16, "tanh"), tf_keras.layers.BatchNormalization()]
    model = tf_keras.Sequential([*stack, tf_keras.layers.Dense(10, dtype="float32")])
    model.compile("sgd", tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model.fit(*digits(128), epochs=3, shuffle=False, verbose=0).history["loss"]


def variational_inference():
    posterior = tfp.distributions.Normal(
        tf.Variable(0.0), tfp.util.TransformedVariable(1.0, tfp.bijectors.Softplus())
    )
    target = tfp.distributions.Normal(3.0, 0.5).log_prob
    optimizer = tf_keras.optimizers.Adam(0.1)
    return tfp.vi.fit_surrogate_posterior(target, posterior, optimizer, 20, seed=(1, 2))


def hamiltonian_monte_carlo():
    target = tfp.distributions.StudentT(4.0, 1.0, 2.0).log_prob
    kernel = tfp.mcmc.HamiltonianMonteCarlo(target, 0.3, 3)
    return tfp.mcmc.sample_chain(5, tf.zeros(2), kernel=kernel, trace_fn=None, seed=(1, 2))


def value_and_gradient():
    return tfp.math.value_and_gradient(lambda x, y: x * tf.sin(y), [2.0, 0.5])[1]


PROGRAMS = [
    (lambda: keras_2("float32"), 1e-4),
    (lambda: keras_2("mixed_float16"), 0.01),
    *((each, 1e-4) for each in (variational_inference, hamiltonian_monte_carlo)),
    (value_and_gradient, 1e-6),
]


def outcome(program):
    tf_keras.utils.set_random_seed(0)
    return np.asarray(program())


if __name__ == "__main__":
    for program, tolerance in PROGRAMS:
        expected = outcome(program)
        with mg.install(), mock.patch.object(pywrap_tfe, "TFE_Py_TapeSetNew", None):
            assert_close(outcome(program), expected, rtol=tolerance)
