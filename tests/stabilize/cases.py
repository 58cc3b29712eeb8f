"""Small models whose forward pass leaves float16's range, each in one known place."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.support import digits


def in_policy(policy, build):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    try:
        return build()
    finally:
        keras.config.set_dtype_policy("float32")


def around(function, policy="mixed_float16", *before):
    """A model of one layer named "f" that applies `function`, after any others."""
    build = lambda: keras.Sequential(
        [keras.Input((None,)), *before, layers.Lambda(function, name="f")], name="m"
    )
    return in_policy(policy, build)


def names(plan):
    return sorted(path.split("/")[-1] for path in plan.layers)


@keras.saving.register_keras_serializable("tests")
class RootMeanSquare(layers.Layer):
    def call(self, x):
        return x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + 1e-6)


@keras.saving.register_keras_serializable("tests")
class Block(layers.Layer):
    """As in T5: a large branch joins the stream by a plain `+`. Its config omits its sublayers."""

    def __init__(self, gain, **kwargs):
        super().__init__(**kwargs)
        self.gain, dtype = gain, self.dtype_policy
        self.norm = RootMeanSquare(dtype=dtype, name=f"{self.name}_norm")
        spread = keras.initializers.RandomNormal(stddev=gain / 4, seed=1)
        self.parts = {
            "up": layers.Dense(32, "tanh", dtype=dtype, name=f"{self.name}_up"),
            "down": [layers.Dense(16, None, True, spread, dtype=dtype, name=f"{self.name}_down")],
        }

    def build(self, shape):
        self.norm.build(shape)
        self.parts["up"].build(shape)
        self.parts["down"][0].build((*shape[:-1], 32))

    def call(self, x):
        return x + self.parts["down"][0](self.parts["up"](self.norm(x)))

    def get_config(self):
        return super().get_config() | {"gain": self.gain}


def stack(dtype=None):
    return [
        layers.Dense(16, name="first", dtype=dtype),
        Block(1.0, name="calm", dtype=dtype),
        Block(1e5, name="wild", dtype=dtype),
        RootMeanSquare(name="last_norm", dtype=dtype),
        layers.Dense(10, name="logits", dtype=dtype),
    ]


# What a float32 stream from the large branch to the next norm takes.
MOVED = ["last_norm", "net", "wild", "wild_down"]


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = stack(self.dtype_policy)

    def build(self, shape):
        self.call(tf.zeros([1, *shape[1:]]))

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def functional():
    x = inputs = keras.Input((64,))
    for layer in stack():
        x = layer(x)
    return keras.Model(inputs, x, name="net")


KINDS = {
    "Sequential": lambda: keras.Sequential([keras.Input((64,)), *stack()], name="net"),
    "Functional": functional,
    "subclassed": lambda: Subclassed(name="net"),
}


def pair(kind="Sequential", policy="mixed_float16"):
    """A half-precision model, and a float32 one with the same weights."""
    half, exact = (in_policy(each, KINDS[kind]) for each in (policy, "float32"))
    for each in (half, exact):
        each(digits(2)[0])
    if policy == "float16":  # Its weights must fit.
        half.set_weights([np.clip(each, -6e4, 6e4) for each in exact.get_weights()])
    exact.set_weights(half.get_weights())
    return half, exact
