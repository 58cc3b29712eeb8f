"""Tensor lists, which carry `TensorArray`s and a loop's saved values."""

from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import cast, wide_dtype
from mixedgrad._rules.lists import zeros_for
from mixedgrad._rules.op import Op
from mixedgrad._rules.registry import Takes, rule
from mixedgrad._rules.stock import stock
from mixedgrad._rules.walker import Adjoint


@rule(
    *("TensorListConcat", "TensorListConcatV2", "TensorListFromTensor", "TensorListGather"),
    *("TensorListGetItem", "TensorListPopBack", "TensorListPushBack", "TensorListResize"),
    *("TensorListScatter", "TensorListScatterV2", "TensorListScatterIntoExistingList"),
    *("TensorListSetItem", "TensorListSplit", "TensorListStack"),
    takes=Takes.AS_GIVEN,
)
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
