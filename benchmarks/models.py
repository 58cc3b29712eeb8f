"""The models that accuracy and cost are measured on. Each follows the global dtype policy."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

Batch = tuple[np.ndarray, np.ndarray]


def mlp(*sizes: int, activation: object = "tanh") -> keras.Model:
    hidden = [layers.Dense(size, activation) for size in sizes[1:-1]]
    return keras.Sequential([keras.Input(sizes[:1]), *hidden, layers.Dense(sizes[-1])])


def cnn(side: int = 16, channels: int = 16, batch_norm: bool = True) -> keras.Model:
    def block(filters: int) -> list[keras.Layer]:
        norm = [layers.BatchNormalization()] if batch_norm else []
        return [
            layers.Conv2D(filters, 3, padding="same"),
            *norm,
            layers.ReLU(),
            layers.MaxPooling2D(),
        ]

    blocks = itertools.chain(block(channels), block(2 * channels))
    return keras.Sequential(
        [keras.Input((side, side, 3)), *blocks, layers.Flatten(), layers.Dense(10)]
    )


def smooth_cnn() -> keras.Model:
    convolutions = [layers.Conv2D(n, 3, padding="same", activation="tanh") for n in (2, 8)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10)]
    return keras.Sequential([keras.Input((64, 64, 1)), *convolutions, *head])


def residual_cnn(blocks: int = 4, side: int = 56, channels: int = 64) -> keras.Model:
    x = inputs = keras.Input((side, side, channels))
    for _ in range(blocks):
        convolved = layers.Conv2D(channels, 3, padding="same", use_bias=False)(x)
        x = layers.Add()([x, layers.ReLU()(layers.BatchNormalization()(convolved))])
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def transformer_block(x: keras.KerasTensor, heads: int) -> keras.KerasTensor:
    width, normed = x.shape[-1], layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(heads, width // heads)(normed, normed)])
    hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
    return layers.Add()([x, layers.Dense(width)(hidden)])


def transformer(blocks: int = 2, length: int = 32, width: int = 64, heads: int = 4) -> keras.Model:
    x = inputs = keras.Input((length, width))
    for _ in range(blocks):
        x = transformer_block(x, heads)
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def language_model(vocabulary: int, width: int, blocks: int = 1, length: int = 16) -> keras.Model:
    """Its embedding also gives the logits, and is its largest weight."""
    tokens, embedding = keras.Input((length,), dtype="int32"), layers.Embedding(vocabulary, width)
    x = embedding(tokens)
    for _ in range(blocks):
        x = transformer_block(x, 4)
    logits = layers.Lambda(
        lambda x: x @ keras.ops.cast(keras.ops.transpose(embedding.embeddings), x.dtype)
    )
    return keras.Model(tokens, logits(x))


def _in_blocks(shape: tuple[int, ...], *blocks: Callable[..., keras.KerasTensor]) -> keras.Model:
    """Each function becomes a model of its own, which `keras.remat` can be put around."""
    stack = keras.Sequential([keras.Input(shape)])
    for index, block in enumerate(blocks):
        x = keras.Input(shape, dtype=keras.config.dtype_policy().compute_dtype if index else None)
        stack.add(keras.Model(x, block(x)))
        shape = stack.layers[-1].output_shape[1:]
    return stack


def transformer_in_blocks(blocks: int = 8) -> keras.Model:
    head = keras.Sequential([layers.GlobalAveragePooling1D(), layers.Dense(10)])
    return _in_blocks((512, 768), *[lambda x: transformer_block(x, 12)] * blocks, head)


def resnet50_in_blocks() -> keras.Model:
    def convolved(x: keras.KerasTensor, filters: int, size: int, stride: int = 1) -> Any:
        x = layers.Conv2D(filters, size, stride, padding="same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    def stem(x: keras.KerasTensor) -> keras.KerasTensor:
        return layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(convolved(x, 64, 7, 2)))

    def bottleneck(width: int, stride: int, x: keras.KerasTensor) -> keras.KerasTensor:
        y = layers.ReLU()(convolved(x, width, 1))
        y = convolved(layers.ReLU()(convolved(y, width, 3, stride)), 4 * width, 1)
        shortcut = x if x.shape == y.shape else convolved(x, 4 * width, 1, stride)
        return layers.ReLU()(layers.Add()([shortcut, y]))

    blocks = [
        functools.partial(bottleneck, 64 * 2**stage, 2 if stage and not index else 1)
        for stage, count in enumerate((3, 4, 6, 3))
        for index in range(count)
    ]
    head = keras.Sequential([layers.GlobalAveragePooling2D(), layers.Dense(10)])
    return _in_blocks((224, 224, 3), stem, *blocks, head)


def lstm(steps: int = 200, unroll: bool = False) -> keras.Model:
    recurrent = layers.LSTM(32, return_sequences=True, unroll=unroll)
    head = [layers.GlobalAveragePooling1D(), layers.Dense(10)]
    return keras.Sequential([keras.Input((steps, 8)), layers.Dense(8), recurrent, *head])


def batch_for(model: keras.Model, size: int) -> Batch:
    """Normal inputs that both half dtypes hold exactly, and labels from half of the classes.

    Balanced labels would make a large batch's gradient a small difference of large sums.
    """
    random = np.random.default_rng(0)
    x = np.round(random.normal(size=(size, *model.input_shape[1:])) * 16) / 16
    return x.astype("float32"), random.integers(0, 5, size)


def built(build: object, policy: str, like: keras.Model | None = None) -> keras.Model:
    """`build()` under a policy, with seeded weights or those of `like`."""
    previous = keras.config.dtype_policy(), keras.config.floatx()
    keras.config.set_dtype_policy(policy)
    keras.config.set_floatx("float64" if policy == "float64" else "float32")
    try:
        keras.utils.set_random_seed(0)
        model = build()
    finally:
        keras.config.set_dtype_policy(previous[0])
        keras.config.set_floatx(previous[1])
    if like is not None:
        model.set_weights(like.get_weights())
    return model
