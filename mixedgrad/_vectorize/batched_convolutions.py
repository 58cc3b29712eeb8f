"""The batching rule of convolutions and their backward kernels.

Rows of images join the batch, and rows of filters join the channels, so each stays one kernel.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._rules.forms import CONVOLUTIONS
from mixedgrad._shapes import as_vector, dims_of
from mixedgrad._tf import graphs
from mixedgrad._vectorize.batching import Operand, RowBatch, Rows, on_axis, per_image

_IMAGE, _FILTER, _RESULT = range(3)  # The slots of a form, and of a backward kernel's inputs.

Fold = tuple[int, int]  # An axis that the rows join, and the number of groups along it.


def _folded(rows: tf.Tensor, fold: Fold) -> tf.Tensor:
    """From [rows, ..., groups * k, ...] to [..., groups * rows * k, ...]."""
    (axis, groups), (count, *dims) = fold, dims_of(rows)
    before, after = dims[:axis], dims[axis + 1 :]
    split = tf.reshape(rows, as_vector([count, *before, groups, dims[axis] // groups, *after]))
    moved = tf.transpose(split, [*range(1, axis + 2), 0, *range(axis + 2, len(dims) + 2)])
    return tf.reshape(moved, as_vector([*before, count * dims[axis], *after]))


def _unfolded(tensor: tf.Tensor, fold: Fold, count: Any, dims: Sequence[Any]) -> tf.Tensor:
    axis, groups = fold
    split = [*dims[:axis], groups, count, dims[axis] // groups, *dims[axis + 1 :]]
    order = [axis + 1, *range(axis + 1), *range(axis + 2, len(dims) + 2)]
    moved = tf.transpose(tf.reshape(tensor, as_vector(split)), order)
    return tf.reshape(moved, as_vector([count, *dims]))


def _with_folds(
    op: tf.Operation,
    slot: int,
    values: Sequence[Operand],
    folds: Mapping[int, Fold],
    batch: RowBatch,
) -> Rows:
    inputs = list(values)
    for each, fold in folds.items():
        if each != slot:
            inputs[each] = _folded(on_axis(values[each], 0, batch), fold)
    axis, known = folds[slot][0], op.outputs[0].shape.as_list()
    if slot != _RESULT:
        sizes = [values[slot][i] if dim is None else dim for i, dim in enumerate(known)]
        inputs[slot] = as_vector([*sizes[:axis], batch.rows * sizes[axis], *sizes[axis + 1 :]])
    (result,) = graphs.copy_op(op, inputs)
    dims = [new if old is None else old for old, new in zip(known, dims_of(result), strict=True)]
    return Rows(_unfolded(result, folds[slot], batch.rows, dims))


def _filter_by_taps(op: tf.Operation, image: Rows, cotangent: Rows, channels: int) -> Rows | None:
    """Each row's filter gradient from its own images, by one product for each tap."""
    *taps, inputs, outputs = op.outputs[0].shape
    axes = [axis for axis in range(1, len(taps) + 2) if axis != channels]
    order = [0, 1, *(axis + 1 for axis in axes), channels + 1]
    x, dy = (tf.transpose(each.along(0), order) for each in (image, cotangent))
    strides, dilations = ([op.get_attr(name)[a] for a in axes] for name in ("strides", "dilations"))
    (count, examples, *lengths, width), steps = dims_of(x), dims_of(dy)[2:-1]
    spans = [(n - 1) * stride + 1 for n, stride in zip(steps, strides, strict=True)]
    padding = []
    for i, axis in enumerate(axes):
        lacking = spans[i] + (taps[i] - 1) * dilations[i] - lengths[i]
        lacking = tf.maximum(lacking, 0) if tf.is_tensor(lacking) else max(lacking, 0)
        explicit = op.get_attr("padding") == b"EXPLICIT"
        before = op.get_attr("explicit_paddings")[2 * axis] if explicit else lacking // 2
        padding.append([before, lacking])
    x = tf.pad(x, [[0, 0], [0, 0], *padding, [0, 0]])
    groups = width // inputs
    flat = [count, examples * math.prod(steps), groups]
    dy, pieces = tf.reshape(dy, as_vector([*flat, outputs // groups])), []
    for tap in itertools.product(*map(range, taps)):
        starts = [offset * dilation for offset, dilation in zip(tap, dilations, strict=True)]
        window = [slice(a, a + n, step) for a, n, step in zip(starts, spans, strides, strict=True)]
        seen = tf.reshape(x[:, :, *window], as_vector([*flat, inputs]))
        pieces.append(tf.einsum("rpgi,rpgo->rigo", seen, dy))
    return Rows(tf.reshape(tf.stack(pieces, 1), as_vector([count, *taps, inputs, outputs])))


def convolution(op: tf.Operation, values: Sequence[Operand], batch: RowBatch) -> Rows | None:
    slot = CONVOLUTIONS[op.type].index(op.type)
    varying = {index for index, value in enumerate(values) if isinstance(value, Rows)}
    shapes = [op.outputs[0].shape if each == slot else op.inputs[each].shape for each in range(3)]
    if slot in varying or any(shape.rank is None for shape in shapes):
        return None
    if _FILTER not in (slot, *varying):
        rule = per_image(_IMAGE) if slot == _RESULT else per_image(_RESULT, sizes=_IMAGE)
        return rule(op, values, batch)
    last = shapes[_FILTER].rank - 1
    channels = 1 if op.get_attr("data_format").startswith(b"NC") else last
    if shapes[_IMAGE][channels] is None or not shapes[_FILTER].is_fully_defined():
        return None
    groups = shapes[_IMAGE][channels] // shapes[_FILTER][-2]
    if op.type.startswith("Depthwise"):  # Channels never meet, so each row can have its own.
        folds = {_IMAGE: (channels, 1), _FILTER: (last - 1, 1), _RESULT: (channels, 1)}
    elif varying | {slot} == {_IMAGE, _FILTER}:
        folds = {_IMAGE: (channels, groups), _FILTER: (last - 1, 1)}
    elif varying | {slot} == {_FILTER, _RESULT}:
        folds = {_FILTER: (last, groups), _RESULT: (channels, groups)}
    elif slot == _FILTER:
        return _filter_by_taps(op, values[_IMAGE], values[_RESULT], channels)
    else:
        return None
    return _with_folds(op, slot, values, folds, batch)
