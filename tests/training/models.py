"""Small seeded models, data and comparisons for the training tests."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.support import digits

LOSS = {"class_name": "SparseCategoricalCrossentropy", "config": {"from_logits": True}}


def classifier(policy="float32", *, batch_norm=True, dropout=0.0, penalty=None):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    try:
        stack = [layers.Dense(16, kernel_regularizer="l2", name="hidden")]
        stack += [layers.BatchNormalization(name="norm")] * batch_norm
        stack += [layers.Activation("tanh", name="tanh")]
        stack += [layers.Dropout(dropout, seed=1, name="dropout")] if dropout else []
        stack += [layers.Dense(10, name="logits")]
        if penalty is not None:
            stack = [penalty(keras.Sequential([keras.Input((64,)), *stack], name="inner"))]
        return keras.Sequential([keras.Input((64,)), *stack], name="classifier")
    finally:
        keras.config.set_dtype_policy("float32")


def compiled(model, optimizer=None, **options):
    optimizer = optimizer or keras.optimizers.Adam(0.01)
    model.compile(optimizer, keras.losses.get(LOSS), metrics=["accuracy"], **options)
    return model


def attached(policy="mixed_float16", optimizer=None, **options):
    return mg.attach(compiled(classifier(policy, **options), optimizer))


def batches(count, size=16):
    x, y = digits(1797)
    rows = np.arange(count * size).reshape(count, size) % len(x)
    return [(x[each], y[each]) for each in rows]


def poisoned(batch, value):
    x = batch[0].copy()
    x[-1] = value
    return x, batch[1]


def dataset(pairs):
    return tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, zip(*pairs, strict=True))))


def fit(model, pairs, **options):
    return model.fit(dataset(pairs), verbose=0, shuffle=False, **options).history


def skipping(cause="the loss"):
    return pytest.warns(UserWarning, match=f"step was skipped because .*{cause}")


def state(model):
    """All that a skipped step must leave alone."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    return [v.numpy() for v in (*model.variables, *optimizer.variables, *model.metrics_variables)]


def assert_same(first, second):
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_array_equal(ours, theirs)
        assert np.isfinite(np.asarray(ours, "float64")).all()
