"""Random ops that take their seed as an input, as all of Keras's do."""

import tensorflow as tf

from mixedgrad._rules import register
from mixedgrad._vectorize import batching

register(
    "StatelessRandomGetKeyCounter",
    *(f"StatelessRandom{name}V2" for name in ("Normal", "Uniform", "UniformFullInt", "UniformInt")),
    "StatelessTruncatedNormalV2",
    batching=batching.row_by_row,
)
# `tf.random.Generator` makes its keys so.
register(
    "Bitcast",
    batching=lambda op, values, _: batching.Rows(
        tf.bitcast(values[0].along(0), op.get_attr("type"))
    ),
)
