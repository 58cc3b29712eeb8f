"""One compiled training step on the accelerator's path, against the stock tape in float32."""

import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import STOCK_TAPE, array

LIMITS = {"mixed_float16": 4 * 2.0**-11, "mixed_bfloat16": 4 * 2.0**-8}  # Four roundings.


def weighted_mean(_, y):
    """A loss with a cotangent that differs from element to element."""
    y = keras.ops.cast(y, "float32")
    weights = np.random.default_rng(1).uniform(-0.5, 1.5, y.shape[1:]).astype("float32")
    return keras.ops.mean(y * weights)


def _made(build, policy):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    return build(policy)


@contextlib.contextmanager
def _drawing_as_xla_does():
    """It makes other numbers of the same seed."""

    def compiled(draw, *args, **options):
        return tf.function(lambda: draw(*args, **options), jit_compile=True, autograph=False)()

    random = keras.src.backend.random
    with pytest.MonkeyPatch.context() as patch:
        for name in ("beta", "dropout", "normal", "randint", "shuffle", "uniform"):
            patch.setattr(random, name, functools.partial(compiled, getattr(random, name)))
        yield


def gradients_of_one_step(build, policy, batch_for, *, jit_compile=True, **options):
    """Returns the model that `build(policy)` makes, and the gradients by its weights' ids.

    The exact ones are a float32 twin's, and ours are read from the momentum. Both have the same
    seeds, and weights that bfloat16 holds exactly.
    """
    twin, model = _made(build, "float32"), _made(build, policy)
    for theirs, ours in zip(twin.variables, model.variables, strict=True):
        if theirs.trainable:
            theirs.assign(keras.ops.cast(keras.ops.cast(theirs, "bfloat16"), theirs.dtype))
        ours.assign(keras.ops.cast(theirs, ours.dtype))
    x = keras.tree.map_structure(batch_for, model.input)
    with _drawing_as_xla_does() if jit_compile else contextlib.nullcontext(), STOCK_TAPE() as tape:
        loss = weighted_mean(None, twin(x, training=True)) + sum(twin.losses)
    exact = tape.gradient(
        loss, [each.value for each in twin.trainable_weights], unconnected_gradients="zero"
    )
    inner = keras.optimizers.SGD(1.0, momentum=0.5)
    optimizer = keras.optimizers.LossScaleOptimizer(inner, 64)
    model.compile(optimizer, weighted_mean, jit_compile=jit_compile, run_eagerly=not jit_compile)
    assert model.jit_compile == jit_compile
    mg.attach(model, kernels="emulated", **options)
    model.train_on_batch(x, np.zeros(len(keras.tree.flatten(x)[0])))
    assert int(inner.iterations.numpy()) == 1
    keys = list(map(id, model.trainable_weights))
    ours = {key: -array(each) for key, each in zip(keys, inner.momentums, strict=True)}
    return model, dict(zip(keys, map(array, exact), strict=True)), ours


def worst_error(weights, exact, ours):
    """Of any of the weights. Beside the others, a gradient that should be zero is only noise."""
    keys = list(map(id, weights))
    whole = np.sqrt(sum(np.sum(exact[key] ** 2) for key in keys))
    assert whole > 0
    norm = np.linalg.norm
    return np.max([norm(ours[k] - exact[k]) / max(norm(exact[k]), 0.05 * whole) for k in keys])
