"""The entry of each op, by family. An op that has none runs TensorFlow's rule, in float32."""

from mixedgrad._ops import (  # noqa: F401 (importing a family registers it)
    activations,
    arithmetic,
    calls,
    colors,
    contractions,
    control_flow,
    custom,
    cuts,
    functions,
    fused,
    lists,
    losses,
    movement,
    pooling,
    py_function,
    reductions,
    resizing,
    sampling,
    segments,
    signal,
)
