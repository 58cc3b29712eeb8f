"""A GPU's arithmetic on a CPU: its half kernels for the stock tape, and TF32."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import op_callbacks

from benchmarks.floor import HALF, widened

_SUMMING = ("MatMul", "Einsum", "Conv", "BiasAddGrad")


def _with_wide_sums(
    op_type: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
) -> list[tf.Tensor] | None:
    if graph is None or outputs is None:
        return None
    sums = op_type in ("Sum", "Mean") or any(part in op_type for part in _SUMMING)
    if not sums or outputs[0].dtype not in HALF:
        return list(outputs)
    wide_attrs = dict(outputs[0].op.node_def.attr)
    wide_attrs["T"] = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
    wide = graph.create_op(op_type, list(map(widened, inputs)), [tf.float32], attrs=wide_attrs)
    return [tf.cast(wide.outputs[0], outputs[0].dtype)]


class EmulatedStockTape(tf.GradientTape):
    """Its backward kernels sum in float32 and round once. For use in a `tf.function`."""

    def gradient(self, *args: Any, **kwargs: Any) -> Any:
        op_callbacks.add_op_callback(_with_wide_sums)
        try:
            return super().gradient(*args, **kwargs)
        finally:
            op_callbacks.remove_op_callback(_with_wide_sums)


def _as_tf32(operand: Any) -> Any:
    """Rounded to 11 bits if TensorFlow's switch is on, with a slope of 1."""
    is_float32 = isinstance(operand, tf.Tensor) and operand.dtype == tf.float32
    if not (is_float32 and tf.config.experimental.tensor_float_32_execution_enabled()):
        return operand
    bits = tf.bitcast(tf.stop_gradient(operand), tf.int32)
    rounded = tf.bitcast(tf.bitwise.bitwise_and(bits + 2**12, -(2**13)), tf.float32)
    return operand + tf.stop_gradient(rounded - operand)


def _is_product(op_type: str) -> bool:
    return "MatMul" in op_type or op_type.startswith(("Conv2D", "Conv3D", "Einsum"))


@contextlib.contextmanager
def eager_tf32() -> Iterator[None]:
    """Runs eager products as a recent GPU does."""
    original = pywrap_tfe.TFE_Py_FastPathExecute

    def execute(context: Any, op_type: str, *arguments: Any) -> Any:
        if _is_product(op_type):
            arguments = tf.nest.map_structure(_as_tf32, arguments)
        return original(context, op_type, *arguments)

    with mock.patch.object(pywrap_tfe, "TFE_Py_FastPathExecute", execute):
        yield


def make_traced_products_tf32() -> None:
    """The same for the products of the function that is being traced, so far."""
    for op in tf.compat.v1.get_default_graph().get_operations():
        for index, operand in enumerate(op.inputs if _is_product(op.type) else ()):
            op._update_input(index, _as_tf32(operand))
