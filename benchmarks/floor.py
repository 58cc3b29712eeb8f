"""The floor: a float32 backward pass over a half-precision forward pass's values.

It owes nothing to mixedgrad. The model's graph is replayed op by op, twice: in half precision for
the value, and in float32, from the same inputs, for the stock tape to differentiate.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import context, execute, record

HALF = (tf.float16, tf.bfloat16)


def _execute(op: tf.Operation, inputs: list[tf.Tensor], wide: bool) -> list[tf.Tensor]:
    attrs: list[Any] = []
    for attr in op.op_def.attr:
        value = op.get_attr(attr.name)
        if attr.type == "type":
            value = (tf.float32 if wide and value in HALF else value).as_datatype_enum
        attrs += [attr.name, value]
    outputs = execute.quick_execute(
        op.type.encode(), len(op.outputs), inputs, tuple(attrs), context.context()
    )
    if wide:
        execute.record_gradient(op.type, inputs, tuple(attrs), outputs)
    return outputs


def widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype in HALF else tensor


def _replay_op(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    if op.type == "Const":
        return [widened(tf.constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype))]
    if op.type == "PartitionedCall":
        called = op.graph._get_function(op.get_attr("f").name)
        results = _replay(called.graph, inputs)
        # The called function is compiled, and its sums are wider than its ops' eager kernels'.
        function = called.call_flat
    else:
        results = _execute(op, inputs, wide=True)

        def function(*narrow: tf.Tensor) -> list[tf.Tensor]:
            return _execute(op, list(narrow), wide=False)

    if not any(output.dtype in HALF for output in op.outputs):
        return results
    with record.stop_recording():
        pairs = zip(inputs, op.inputs, strict=True)
        narrow = [tf.cast(x, like.dtype) if like.dtype in HALF else x for x, like in pairs]
        rounded = list(map(widened, function(*narrow)))
    return [value + (y - tf.stop_gradient(y)) for value, y in zip(rounded, results, strict=True)]


def _replay(graph: tf.Graph, arguments: list[tf.Tensor]) -> list[tf.Tensor]:
    values = {x.name: value for x, value in zip(graph.inputs, arguments, strict=True)}
    for op in graph.get_operations():
        if op.outputs and op.outputs[0].name not in values:  # No input, no update of a variable.
            results = _replay_op(op, [values[tensor.name] for tensor in op.inputs])
            values.update((output.name, y) for output, y in zip(op.outputs, results, strict=True))
    return [values[output.name] for output in graph.outputs]


def with_float32_derivatives(
    model: keras.Model, spec: tf.TensorSpec
) -> Callable[[tf.Tensor], tf.Tensor]:
    """A function with the model's values in training. The model may hold no loop."""
    traced = tf.function(lambda x: model(x, training=True), autograph=False)
    function = traced.get_concrete_function(spec)

    def forward(x: tf.Tensor) -> tf.Tensor:
        for variable in function.graph.trainable_variables:
            variable.read_value()  # So that the tape watches it.
        return _replay(function.graph, [x, *function.captured_inputs])[0]

    return forward
