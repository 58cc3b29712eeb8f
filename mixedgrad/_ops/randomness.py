"""Random ops that take their seed as an input, as all of Keras's do."""

import tensorflow as tf

from mixedgrad._rules import register, slicing, windows
from mixedgrad._vectorize import batching

register(
    "StatelessRandomGetKeyCounter",
    *(f"StatelessRandom{name}V2" for name in ("Normal", "UniformFullInt", "UniformInt")),
    "StatelessTruncatedNormalV2",
    batching=batching.row_by_row,
)
register("StatelessRandomUniformV2", batching=batching.row_by_row, slicing=windows.UNIFORM)
# `tf.random.Generator` makes its keys so.
register(
    "Bitcast",
    batching=lambda op, values, _: batching.Rows(
        tf.bitcast(values[0].along(0), op.get_attr("type"))
    ),
    slicing=slicing.BITCAST,
)
