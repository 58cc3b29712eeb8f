"""Both orders under XLA, on tensors whose length depends on the data. Stock eager is the oracle."""

import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.ops.op_table import ROWS
from tests.support import STOCK_TAPE, assert_close, relative_error

KEPT = tf.constant([1, 0, 1, 1, 0, 1, 0]) > 0
W = tf.constant(np.random.default_rng(0).uniform(-1, 1, (7, 2)))
m, n = tf.math, lambda x: tf.shape(x)[0]
places = lambda x: tf.range(n(x))[:, None] + 1
pairs = lambda x: tf.matmul(x, x, transpose_b=True)

# These work along the axis that varies: x has 4 of w's 7 rows, and y has 2.
ALONG = {
    "concat": lambda x, y, w: tf.concat([x, y], 0),
    "concat with fixed parts": lambda x, y, w: tf.concat([w, x, w, y], 0),
    "two gathers": lambda x, y, w: (
        tf.gather(x, tf.where(x[:, 0] > -9)[:, 0]) * tf.gather(x, n(x) - 1 - tf.range(n(x)))
    ),
    "head": lambda x, y, w: x[:2],
    "differences": lambda x, y, w: x[1:] - x[:-1],
    "up to a length": lambda x, y, w: w[: n(y)],
    "from a length": lambda x, y, w: w[n(y) :],
    "slice to the end": lambda x, y, w: tf.slice(x, [1, 0], [-1, -1]),
    "slice of a length": lambda x, y, w: tf.slice(x, [1, 0], [n(y), 2]),
    "slice at a length": lambda x, y, w: tf.slice(x, [n(y), 0], [1, 2]),
    "slice of a fixed tensor": lambda x, y, w: tf.slice(w, [n(y), 0], [n(x), 2]),
    "pad": lambda x, y, w: tf.pad(x, [[1, 2], [0, 0]]),
    "pad to a length": lambda x, y, w: tf.pad(x, [[0, 7 - n(x)], [0, 0]]),
    "reverse": lambda x, y, w: tf.reverse(x, [0]),
    "cumsum": lambda x, y, w: tf.cumsum(x) * tf.cumsum(x, reverse=True),
    "reversed exclusive cumsum": lambda x, y, w: tf.cumsum(x, reverse=True, exclusive=True),
    "cumprod": lambda x, y, w: m.cumprod(x),
    "tile": lambda x, y, w: tf.tile(x, [2, 1]),
    "stack": lambda x, y, w: tf.reshape(tf.stack([x, x * x]), [-1, 2]),
    "flatten": lambda x, y, w: tf.reshape(tf.transpose(x), [-1, 1]),
    "standardize": lambda x, y, w: (x - tf.reduce_mean(x, 0)) / m.reduce_std(x, 0),
    "extremes": lambda x, y, w: x * tf.reduce_max(x, 0) * tf.reduce_min(y, 0),
    "product": lambda x, y, w: x * tf.reduce_prod(x, 0),
    "softmax": lambda x, y, w: tf.nn.softmax(x, 0) * tf.nn.log_softmax(x, 0),
    "products": lambda x, y, w: pairs(x) @ tf.einsum("ia,ja,jb->ib", x, y, y),
    "distances": lambda x, y, w: tf.reduce_sum((x[:, None] - y[None]) ** 2, -1),
    "top_k": lambda x, y, w: m.top_k(tf.transpose(x), 2)[0],
    "sort": lambda x, y, w: tf.sort(x, 0),
    "segments by a length": lambda x, y, w: m.unsorted_segment_sum(w, tf.range(7) % n(x), n(x)),
    "scatter": lambda x, y, w: tf.scatter_nd(places(x), x, [7, 2]),
    "scatter update": lambda x, y, w: tf.tensor_scatter_nd_update(w, places(x), x),
    "gather_nd": lambda x, y, w: tf.gather_nd(w, tf.where(w > 0))[:, None],
    "gather": lambda x, y, w: tf.gather(x, [1, 0, 1]) * tf.gather_nd(x, [[1], [2], [1]]),
    "a second mask": lambda x, y, w: tf.boolean_mask(x, x[:, 0] > x[0, 0] - 0.3),
    "unique indices": lambda x, y, w: tf.gather(w, tf.unique(n(y) + [3, 1, 3, 0, 1])[0]),  # noqa: RUF005
    "partition": lambda x, y, w: tf.concat(tf.dynamic_partition(w, tf.range(7) % n(y), 2), 0),
    "convolution": lambda x, y, w: tf.nn.conv1d(x[None], tf.reshape(w[:6], [3, 2, 2]), 1, "SAME")[
        0
    ],
    "band": lambda x, y, w: tf.linalg.band_part(pairs(x), -1, 0),
}
# XLA gets their forward pass wrong.
MISCOMPILED = {
    "StridedSlice": lambda x, y, w: x[-1] * w,
    "Cumsum": lambda x, y, w: tf.cumsum(x, exclusive=True),
    "Roll": lambda x, y, w: tf.roll(x, 1, 0),
    "MirrorPad": lambda x, y, w: tf.pad(x, [[0, 1], [0, 0]], "REFLECT"),
    "AvgPool": lambda x, y, w: tf.nn.avg_pool1d(x[None], 2, 1, "SAME")[0],
    "MatrixDiagV3": lambda x, y, w: tf.linalg.diag(x[:, 0]),
    "MatrixDiagPartV3": lambda x, y, w: tf.linalg.diag_part(pairs(x))[:, None],
    "SpaceToBatchND": lambda x, y, w: tf.space_to_batch(x[..., None], [2], [[0, 0]])[..., 0],
}
# The table's rows that hold one of those, or that XLA refuses for such a length by itself.
REFUSED = {"mirror pad", "dilated conv2d, padded by hand", "dilated depthwise"}
REFUSED |= {"roll", "pads that keep the batch", "strided slice", "separable_conv2d"}


def along(function):
    def energy(kept, w):
        y = function(w[kept], tf.sin(w)[~kept & (tf.range(7) > 1)], w)
        return tf.reduce_sum(tf.square(y + 1) * tf.cast(places(y), y.dtype))

    return energy, [W]


def across(row):
    def energy(kept, *xs):
        pairs, rows = zip(xs, row.shapes, strict=True), tf.where(kept)[:, 0]
        chosen = (tf.gather(x, rows, axis=s.index("n")) if "n" in s else x for x, s in pairs)
        return tf.reduce_sum(tf.square(row.function(*chosen) + 1))

    return energy, row.inputs(row.dtype, 7)


def both_orders(energy, kept, xs, tape):
    with tape() as outer:
        outer.watch(xs)
        with tape() as inner:
            inner.watch(xs)
            value = energy(kept, *xs)
        first = list(map(tf.convert_to_tensor, inner.gradient(value, xs, None, "zero")))
        along = [tf.reduce_sum(tf.sin(each)) for each in first]
    return first, list(map(tf.convert_to_tensor, outer.gradient(along, xs, None, "zero")))


def misses(problems, oracle=STOCK_TAPE, tape=mg.GradientTape):
    """All are compiled as one program."""
    every = lambda kept, inputs, tape: {
        name: both_orders(energy, kept, inputs[name], tape)
        for name, (energy, _) in problems.items()
    }
    inputs = {name: xs for name, (_, xs) in problems.items()}
    found = tf.function(every, jit_compile=True, autograph=False)(KEPT, inputs, tape)
    return [
        (name, order)
        for name, exact in every(KEPT, inputs, oracle).items()
        for order in (0, 1)
        if not max(map(relative_error, found[name][order], exact[order])) < 1e-4
    ]


@pytest.mark.parametrize("part", range(4))
def test_ops_along_the_axis(part):
    assert misses({name: along(ALONG[name]) for name in list(ALONG)[part::4]}) == []


def test_the_comparison_catches_the_stock_tapes_error():
    assert misses({"concat": along(ALONG["concat"])}, tape=STOCK_TAPE) != []


@pytest.mark.cells
@pytest.mark.parametrize("part", range(8))
def test_every_row_of_the_op_table(part):
    """Our eager tape is the oracle here, as the table's own tests judge it on every row."""
    rows = [
        r for r in ROWS[part::8] if r.xla and r.name not in REFUSED and "n" in sum(r.shapes, ())
    ]
    assert misses({row.name: across(row) for row in rows}, oracle=mg.GradientTape) == []


@pytest.mark.parametrize("name", MISCOMPILED)
def test_an_op_that_xla_gets_wrong_is_refused(name):
    with pytest.raises(ValueError, match=f"doesn't depend on the data for this {name},"):
        misses({name: along(MISCOMPILED[name])})


def test_those_ops_are_allowed_on_other_axes_and_on_a_batch_of_unknown_size():
    near = lambda x, y, w: tf.roll(x, 1, 1) * x[:, -1:] * x[..., -1, None] * x[None, :, -1, None][0]
    assert misses({"other axes": along(near)}) == []
    slope = mg.grad(lambda x: tf.reduce_sum(tf.roll(x, 1, 0)[-1]))
    found = tf.function(slope, [tf.TensorSpec([None])], jit_compile=True)(tf.ones(3))
    assert_close(found, [0, 1, 0])


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_force_fields_gradient(run, dtype):
    def energy(p, w):
        distances = tf.abs(p - tf.transpose(p))
        i, j = tf.unstack(tf.where((distances > 0) & (distances < 2)), axis=1)
        return w * tf.reduce_sum(tf.square(tf.gather(p, i) - tf.gather(p, j)))

    force = lambda p, w: tf.reduce_sum(tf.square(mg.grad(energy)(p, w)))
    with mg.install(kernels="emulated"):
        found = run(mg.grad(force, 1), tf.constant([[0], [1], [5]], dtype), tf.ones([], dtype))
    assert found == 64
