"""The stock tape with a GPU's backward kernels, which sum in float32 and round once."""

from typing import Any

import tensorflow as tf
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
    """For use in a `tf.function`."""

    def gradient(self, *args: Any, **kwargs: Any) -> Any:
        op_callbacks.add_op_callback(_with_wide_sums)
        try:
            return super().gradient(*args, **kwargs)
        finally:
            op_callbacks.remove_op_callback(_with_wide_sums)
