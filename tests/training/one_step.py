"""One compiled training step, on the stock tape and on the accelerator's path of ours."""

import keras
import numpy as np

import mixedgrad as mg
from tests.support import array, values

# Stock's own error is in these, since it is the reference.
LIMITS = {"mixed_float16": 0.01, "mixed_bfloat16": 0.06}


def weighted_mean(_, y):
    """A loss with a cotangent that differs from element to element."""
    y = keras.ops.cast(y, "float32")
    weights = np.random.default_rng(1).uniform(-0.5, 1.5, y.shape[1:]).astype("float32")
    return keras.ops.mean(y * weights)


def gradients_of_one_step(model, x, *, jit_compile=True, **options):
    """Under XLA, or else eagerly. Stock's and ours by each weight's id, from the momentum."""
    start, found = values(model.variables), []
    y = keras.tree.map_structure(lambda _: np.zeros(len(keras.tree.flatten(x)[0])), model.output)
    attach = lambda model: mg.attach(model, kernels="emulated", **options)
    for prepare in (lambda model: model, attach):
        for variable, value in zip(model.variables, start, strict=True):
            variable.assign(value)
        inner = keras.optimizers.SGD(1.0, momentum=0.5)
        losses = keras.tree.map_structure(lambda _: weighted_mean, y)
        model.compile(
            keras.optimizers.LossScaleOptimizer(inner, 64),
            losses,
            jit_compile=jit_compile,
            run_eagerly=not jit_compile,
        )
        assert model.jit_compile == jit_compile
        prepare(model).train_on_batch(x, y)
        assert int(inner.iterations.numpy()) == 1
        weights = model.trainable_weights
        found.append({id(w): -array(m) for w, m in zip(weights, inner.momentums, strict=True)})
    return found


def worst_error(weights, stock, ours):
    """Of any of the weights. Beside the others, a gradient that should be zero is only noise."""
    keys = list(map(id, weights))
    whole = np.sqrt(sum(np.sum(stock[key] ** 2) for key in keys))
    assert whole > 0
    norm = np.linalg.norm
    return np.max([norm(ours[k] - stock[k]) / max(norm(stock[k]), 0.05 * whole) for k in keys])
