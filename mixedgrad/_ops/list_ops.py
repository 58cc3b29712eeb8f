"""Tensor lists, which carry `TensorArray`s and a loop's saved values."""

from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import cast, wide_dtype
from mixedgrad._rules import Adjoint, Op, Takes, example_axis, register
from mixedgrad._rules.adjoints import dense_or_zeros
from mixedgrad._rules.lists import blank_like, zeros_for
from mixedgrad._rules.stock import stock
from mixedgrad._taylor import series_rules
from mixedgrad._vectorize import batched_lists


def _list_op(op: Op, *cotangents: Adjoint) -> Any:
    wide = op.walker.options.wide_lists
    dense = [
        cotangent
        if cotangent is None
        else cast(tf.convert_to_tensor(cotangent), wide_dtype(out.dtype) if wide else out.dtype)
        for cotangent, out in zip(cotangents, op.outputs, strict=True)
    ]
    if op.type == "TensorListPopBack" and dense[0] is None:
        dense[0] = zeros_for(op.outputs[0], op.walker.options)
    return stock(op.widened_shapes() if wide else op, *dense)


def _on_tangents(op: Op, *tangents: tf.Tensor | None) -> list[tf.Tensor]:
    """A list's tangent is a list of wide tangents."""

    def operand(value: tf.Tensor, tangent: tf.Tensor | None) -> tf.Tensor | None:
        if value.dtype.is_integer:
            return value
        if tangent is None and value.dtype == tf.variant:
            tangent = blank_like(value, wide=True)
        return dense_or_zeros(tangent, value, op.walker.options)

    return op.widened().run(list(map(operand, op.inputs, tangents)))


_LIST: dict[str, Any] = {"pullback": _list_op, "takes": Takes.AS_GIVEN}
register(
    *("TensorListConcat", "TensorListConcatV2", "TensorListGather", "TensorListResize"),
    *("TensorListScatter", "TensorListScatterV2", "TensorListScatterIntoExistingList"),
    "TensorListSplit",
    **_LIST,
)
# Those that loops are made of.
_LOOPS = _LIST | {
    "forward": _on_tangents,
    "taylor": series_rules.termwise,
    "axis": example_axis.in_list,
}
register("TensorListFromTensor", **_LOOPS, batching=batched_lists.from_tensor)
register(
    "TensorListGetItem",
    "TensorListPopBack",
    "TensorListStack",
    **_LOOPS,
    batching=batched_lists.read,
)
register("TensorListPushBack", "TensorListSetItem", **_LOOPS, batching=batched_lists.write)
register(*batched_lists.SIZES, batching=batched_lists.size)
