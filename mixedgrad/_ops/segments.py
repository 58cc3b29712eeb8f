"""Ops that scatter, count or reduce by index."""

import tensorflow as tf

from mixedgrad._ops.scans import scan
from mixedgrad._rules import Adjoint, Op, Rerun, Saves, register, rule, windows
from mixedgrad._rules.equivalents import equivalent
from mixedgrad._rules.linear import linear
from mixedgrad._rules.slopes import unless, where
from mixedgrad._rules.stock import stock, stock_in_float32
from mixedgrad._shapes import shape_of

register(
    *("SegmentMean", "SegmentSum", "TensorScatterAdd", "TensorScatterSub"),
    *("SparseSegmentMean", "SparseSegmentSqrtN", "SparseSegmentSum"),
    forward=linear,
    indices=1,
)
register("UnsortedSegmentSum", forward=linear, indices=1, slicing=windows.SEGMENT_SUM)
register("ScatterNd", forward=linear, indices=0, slicing=windows.SCATTER_ND)
register(
    *("SegmentMax", "SegmentMin", "TensorScatterMax", "TensorScatterMin"),
    *("UnsortedSegmentMax", "UnsortedSegmentMin"),
    pullback=lambda op, cotangent: stock(op.widened_for_comparing([cotangent]), cotangent),
    selects=True,
    indices=1,
)


def _products(op: Op, data: tf.Tensor, ids: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    """TensorFlow's rules count zeros, which is right at first order only."""
    rows = tf.reshape(data, tf.concat([[tf.size(ids)], tf.shape(data)[tf.rank(ids) :]], 0))
    order = tf.argsort(tf.reshape(ids, [-1]))
    ids = tf.gather(tf.reshape(ids, [-1]), order)
    running = scan(tf.multiply, tf.gather(rows, order), 0, 1, segments=ids)
    is_last = tf.not_equal(ids, tf.concat([ids, [-1]], 0)[1:])
    return tf.math.unsorted_segment_sum(
        running, tf.where(is_last, ids, -1), shape_of(op.outputs[0])[0]
    )


register(
    "SegmentProd", "UnsortedSegmentProd", **equivalent(_products), saves=Saves.INPUTS, indices=1
)


@rule(
    *(f"SparseSegment{name}Grad" for name in ("Mean", "SqrtN", "Sum")),
    saves=Saves.SHAPES,
    forward=linear,
    indices=1,
)
def _sparse_segments_again(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    reduce = getattr(tf.raw_ops, op.type.removesuffix("Grad") + "WithNumSegments")
    count = shape_of(op.inputs[0])[0]
    return [
        reduce(data=cotangent, indices=op.inputs[1], segment_ids=op.inputs[2], num_segments=count),
        None,
        None,
        None,
    ]


def _only_where(kept: tf.Tensor, adjoint: tf.Tensor) -> tf.Tensor:
    """`kept` has the leading axes of `adjoint`."""
    shape = tf.concat([tf.shape(kept), tf.ones([tf.rank(adjoint) - tf.rank(kept)], tf.int32)], 0)
    return tf.ensure_shape(where(tf.reshape(kept, shape))(adjoint), adjoint.shape)


@rule("TensorScatterUpdate", saves=Saves.INPUTS, forward=linear, indices=1)
def _scatter_update(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    """Of several updates to one place only one lands, and TensorFlow's rule credits them all."""
    by_tensor, _, by_updates = stock_in_float32(op, cotangent)
    indices = op.inputs[1]
    if op.needs[2] and indices.shape[:-1].num_elements() != 1:
        shape = tf.shape(indices)
        numbers = tf.reshape(tf.range(tf.reduce_prod(shape[:-1])), shape[:-1])
        places = tf.zeros(tf.shape(cotangent)[: shape[-1]], tf.int32)
        landed = tf.gather_nd(tf.tensor_scatter_nd_update(places, indices, numbers), indices)
        by_updates = _only_where(tf.equal(landed, numbers), by_updates)
    return [by_tensor, None, by_updates]


@rule("DynamicStitch", saves=Saves.SHAPES, forward=linear)
def _stitch(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    """The same: the last piece with an index wins."""
    indices, numbers, start = op.inputs[: len(op.inputs) // 2], [], tf.constant(0)
    for each in indices:
        numbers.append(start + tf.reshape(tf.range(tf.size(each)), tf.shape(each)))
        start += tf.size(each)
    landed = tf.dynamic_stitch(indices, numbers)
    return [None] * len(indices) + [
        _only_where(tf.equal(tf.gather(landed, each), own), tf.gather(cotangent, each))
        for each, own in zip(indices, numbers, strict=True)
    ]


@rule("Bincount", "DenseBincount", saves=Saves.SHAPES, forward=linear, indices=0)
def _weighted_count(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    values, size, _ = op.inputs
    padded = tf.concat([cotangent, tf.zeros_like(tf.reduce_sum(cotangent, -1, keepdims=True))], -1)
    by_row = int(cotangent.shape.rank == 2)
    return [None, None, tf.gather(padded, tf.minimum(values, size), batch_dims=by_row)]


@rule("OneHot", saves=Saves.SHAPES, forward=linear, indices=0, slicing=windows.ONE_HOT)
def _one_hot(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    on = tf.one_hot(
        op.inputs[0], op.inputs[1], on_value=True, off_value=False, axis=op.get_attr("axis")
    )
    return [None, None, *(tf.reduce_sum(mask(on)(cotangent)) for mask in (where, unless))]


def _range(op: Op, start: tf.Tensor, limit: tf.Tensor, delta: tf.Tensor) -> tf.Tensor:
    return start + delta * tf.cast(tf.range(shape_of(op.outputs[0])[0]), start.dtype)


register("Range", **equivalent(_range), saves=Saves.INPUTS, rerun=Rerun.NEVER)


def _first_occurrences(op: Op, x: tf.Tensor, *axis: tf.Tensor) -> list[tf.Tensor | None]:
    along, numbers = tf.reshape(axis[0], []) if axis else 0, op.outputs[1]
    count = tf.shape(op.outputs[0])[along]
    first = tf.math.unsorted_segment_min(tf.range(tf.size(numbers)), numbers, count)
    return [tf.gather(x, first, axis=along), *[None] * (len(op.outputs) - 1)]


register(
    "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", **equivalent(_first_occurrences)
)


def _isotonic(op: Op, x: tf.Tensor) -> list[tf.Tensor | None]:
    """Each result is the mean of its segment. TensorFlow's rule is right for matrices only."""
    segments = tf.reshape(op.outputs[1], [-1])
    ids = segments + tf.range(tf.size(x)) // tf.shape(x)[-1] * tf.shape(x)[-1]
    means = tf.math.unsorted_segment_mean(tf.reshape(x, [-1]), ids, tf.size(x))
    return [tf.reshape(tf.gather(means, ids), tf.shape(x)), None]


register("IsotonicRegression", **equivalent(_isotonic))
