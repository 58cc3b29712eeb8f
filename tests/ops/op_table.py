"""One row for each op. A new op is a new row, and every test in test_op_table.py covers it."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

LONG = 3000  # Terms in the sums of the half-precision tests: more than float16 can count.


@dataclasses.dataclass(frozen=True)
class Row:
    """`function` takes one tensor for each shape. A dimension "n" is short, or `LONG`."""

    name: str
    function: Callable
    shapes: tuple
    low: float = -1.0
    high: float = 1.0
    second_order: bool = True  # False where the stock tape has no right second order to compare.
    loops: tuple = ()  # The ways that must warn of the loop: see below.
    mixes: bool = False  # Whether forward mode must refuse the batch Jacobian by the first input.
    dtype: tf.DType = tf.float64  # float32 where the kernel computes in nothing wider.
    half: tuple = (tf.float16, tf.bfloat16)  # The half dtypes that the CPU has a kernel for.
    xla: bool = True
    roundings: int = 1  # More where the forward pass itself loses that many times more.

    def inputs(self, dtype, n=3):
        random = np.random.default_rng(len(self.name))
        shapes = [[n if dim == "n" else dim for dim in shape] for shape in self.shapes]
        return [tf.cast(random.uniform(self.low, self.high, shape), dtype) for shape in shapes]


ROWS = []


def row(name, function, *shapes, **options):
    ROWS.append(Row(name, function, shapes, **options))


def rows_of(x):
    return tf.shape(x)[0] if x.shape[0] is None else x.shape[0]


def shape_of(x):
    return [rows_of(x), *x.shape[1:]]


def spd(x):
    return tf.matmul(x, x, transpose_b=True) + 3 * tf.eye(3, dtype=x.dtype)


def numbers(x):
    return (tf.range if x.shape[0] is None else np.arange)(rows_of(x))


def first_rows(x, count=2):
    return numbers(x) % count


# The ways are Jacobians in reverse and in forward mode, and per-example gradients.
EVERY_WAY, EXAMPLES = ("reverse", "forward", "examples"), ("examples",)
NOT_FORWARD, NOT_REVERSE = ("reverse", "examples"), ("forward", "examples")
POSITIVE = {"low": 0.5, "high": 1.5}
NO_HALF = {"half": ()}
m, nn, la = tf.math, tf.nn, tf.linalg

for name in (
    *("abs", "asinh", "atan", "cos", "cosh", "erf", "erfc", "exp", "expm1", "negative"),
    *("sigmoid", "sin", "sinh", "softplus", "square", "tan", "tanh", "log_sigmoid"),
):
    row(name, getattr(m, name), ("n", 2))
for name in ("log", "log1p", "reciprocal", "rsqrt", "sqrt"):
    row(name, getattr(m, name), ("n", 2), **POSITIVE)
for name in ("acos", "asin", "atanh"):
    row(name, getattr(m, name), ("n", 2), low=-0.8, high=0.8)
for name in ("digamma", "lgamma"):
    row(name, getattr(m, name), ("n", 2), low=2, high=3, half=(tf.float16,))
row("acosh", m.acosh, ("n", 2), low=1.5, high=3)
row("erfinv", m.erfinv, ("n", 2), low=-0.8, high=0.8, **NO_HALF)
row("bessel_i0e", m.bessel_i0e, ("n", 2), **POSITIVE, half=(tf.float16,))
for name in (
    "elu",
    "gelu",
    "leaky_relu",
    "relu",
    "relu6",
    "selu",
    "silu",
    "softmax",
    "log_softmax",
):
    row(name, getattr(nn, name), ("n", 4))
row("softsign", nn.softsign, ("n", 4))
row("tanh gelu", lambda x: nn.gelu(x, approximate=True), ("n", 4))
row("mish", lambda x: x * tf.tanh(nn.softplus(x)), ("n", 4))
row("silu with beta", nn.silu, ("n", 2), ())

for name in ("add", "subtract", "multiply", "maximum", "minimum", "squared_difference"):
    row(name, getattr(m, name), ("n", 4), (4,))
for name in (
    "divide",
    "divide_no_nan",
    "multiply_no_nan",
    "pow",
    "atan2",
    "xlogy",
    "xlog1py",
    "xdivy",
):
    row(name, getattr(m, name), ("n", 4), (1, 4), **POSITIVE)
row("outer broadcast", m.multiply, ("n", 1), (1, 4))
row("scalar broadcast", m.add, (), ("n", 2))
row("floormod", lambda x, y: m.floormod(x + 5, y + 2), ("n", 2), (2,), low=0.1, high=0.4)
row(
    "igamma",
    lambda x: m.igamma(tf.constant(2, x.dtype), x),
    ("n",),
    **POSITIVE,
    **NO_HALF,
)
row("add_n", lambda x, y: m.add_n([x, y, x]), ("n", 2), ("n", 2))
row("bias_add", nn.bias_add, ("n", 4), (4,))
row("where", lambda x, y: tf.where(x > 0, x, y), ("n", 2), (2,))
row("clip_by_value", lambda x, y: tf.clip_by_value(x, y - 2, y * 0 + 0.5), ("n", 2), ())
row("clip_by_norm", lambda x: tf.clip_by_norm(x, 0.125, axes=1), ("n", 4))
row("cast", lambda x: tf.cast(tf.cast(x, tf.float64) ** 2, x.dtype), ("n", 2))
row("complex", lambda x, y: tf.abs(tf.complex(x, y) ** 2), ("n",), ("n",), **NO_HALF, **POSITIVE)
row("fft", lambda x: m.real(tf.signal.fft(tf.cast(x, tf.complex128))), (4,), mixes=True)

for name in ("sum", "mean", "max", "min", "prod", "logsumexp", "variance", "std", "euclidean_norm"):
    row(
        f"reduce_{name}",
        lambda x, name=name: getattr(m, f"reduce_{name}")(x, 1),
        ("n", 4),
        low=0.25,
        high=2,
        loops=EXAMPLES if name == "euclidean_norm" else (),
    )
row("mean of all", m.reduce_mean, ("n", 4))
row("sum keeping axes", lambda x: m.reduce_sum(x, [0, -1], keepdims=True), ("n", 2, 2))
row("max with ties", lambda x: m.reduce_max(tf.tile(x, [1000])), (2,))
row("norm", lambda x: tf.norm(x, axis=1), ("n", 4))
row("l2_loss", nn.l2_loss, ("n",), loops=EXAMPLES)
row("l2_normalize", lambda x: m.l2_normalize(x, 1), ("n", 4))
row("cumsum", m.cumsum, ("n",), mixes=True)
row("cumprod", lambda x: m.cumprod(x, 1), ("n", 3), **POSITIVE)
# At -1 the cells would give it a zero cotangent, where the stock tape is no oracle.
row(
    "cumulative_logsumexp",
    lambda x: m.cumulative_logsumexp(x, 1),
    ("n", 3),
    low=-0.9,
    loops=EXAMPLES,
)
row("top_k", lambda x: m.top_k(x, 2)[0], (3, 5), loops=NOT_FORWARD)
row("sort", tf.sort, (2, 5), loops=NOT_FORWARD)
for name in ("sum", "mean", "max"):
    row(
        f"segment_{name}",
        lambda x, name=name: getattr(m, f"segment_{name}")(x, np.arange(rows_of(x)) // 2),
        ("n", 2),
        xla=False,
        loops=EXAMPLES if name == "max" else NOT_REVERSE,
    )
    row(
        f"unsorted_segment_{name}",
        lambda x, name=name: getattr(m, f"unsorted_segment_{name}")(
            x, numbers(x) // 2, ((x.shape[0] or 4) + 1) // 2
        ),
        ("n", 2),
    )
row(
    "sparse_segment_sum",
    lambda x, y: tf.sparse.segment_sum(x, first_rows(y), np.arange(rows_of(y))) * y,
    (2, 2),
    ("n", 2),
    second_order=False,
    xla=False,
)

row("reshape", lambda x: tf.reshape(x, [2, -1]), ("n", 2))
row("expand and squeeze", lambda x: tf.squeeze(tf.expand_dims(x, 0), 2), ("n", 1))
row("transpose", lambda x: tf.transpose(x, [2, 0, 1]), ("n", 2, 2))
row("concat", lambda x, y: tf.concat([x, y, x], 1), ("n", 2), ("n", 1))
row("stack", lambda x, y: tf.stack([x, y], 1), ("n",), ("n",))
row("unstack", lambda x: tf.unstack(x, axis=1)[1], ("n", 3))
row("split", lambda x: tf.split(x, 2, 1)[0], ("n", 4))
row("uneven split", lambda x: tf.split(x, [1, 3], 1)[1], ("n", 4))
row("slice", lambda x: tf.slice(x, [1, 0], [2, 1]), ("n", 2))
row(
    "slice at a computed place",
    lambda x: tf.slice(x, tf.cast(x[0] > -2, "int32"), [2, 1]),
    ("n", 2),
    loops=EXAMPLES,
)
row("strided slice", lambda x: x[::2, None, ::-1], ("n", 2))
row("reverse", lambda x: tf.reverse(x, [0]), ("n", 2), mixes=True)
row("roll", lambda x: tf.roll(x, 1, 0), ("n", 2), mixes=True)
row("pad", lambda x: tf.pad(x, [[1, 0], [0, 2]]), ("n", 2))
row("mirror pad", lambda x: tf.pad(x, [[1, 1], [1, 1]], "REFLECT"), ("n", 3), loops=EVERY_WAY)
row("identity_n", lambda x, y: tf.identity_n([x, y])[0] * y, ("n",), ())
row("broadcast_to", lambda x, y: tf.broadcast_to(x, shape_of(y)) * y, (1, 2), ("n", 2))
row("fill", lambda x, y: tf.fill(shape_of(y), x) * y, (), ("n",))
row("tile", lambda x, y: tf.tile(x, [rows_of(y), 1]) * y, (1, 2), ("n", 2))
row("repeat", lambda x, y: tf.repeat(x, rows_of(y), 0) * y, (1, 2), ("n", 2))
row(
    "uneven repeat",
    lambda x, y: tf.repeat(x, [1, rows_of(y) - 1], 0) * y,
    (2, 2),
    ("n", 2),
    xla=False,
)
row("gather", lambda x, y: tf.gather(x, first_rows(y)) * y, (3, 2), ("n", 2), mixes=True)
row("gather columns", lambda x, y: tf.gather(x, first_rows(y), axis=1) * y[:, 0], (2, 3), ("n", 2))
row(
    "batched gather",
    lambda x, y: tf.gather(x, tf.stack([first_rows(y)] * 2), batch_dims=1) * y,
    (2, 3),
    ("n",),
)
row(
    "gather_nd",
    lambda x, y: tf.gather_nd(x, tf.stack([first_rows(y)] * 2, 1)) * y,
    (2, 2),
    ("n",),
    loops=NOT_FORWARD,
)
row("boolean_mask", lambda x: tf.boolean_mask(x, first_rows(x) == 0), ("n", 2), xla=False)
row("scatter_nd", lambda x: tf.scatter_nd([[3], [1]], x, [4, 2]), (2, 2), loops=NOT_REVERSE)
row(
    "scatter add",
    lambda x, y: tf.tensor_scatter_nd_add(x, [[0], [0]], y),
    ("n", 2),
    (2, 2),
    loops=NOT_REVERSE,
    mixes=True,
)
row(
    "scatter update",
    lambda x, y: tf.tensor_scatter_nd_update(x, [[1]], y),
    ("n", 2),
    (1, 2),
    mixes=True,
)
row(
    "dynamic_stitch",
    lambda x, y: tf.dynamic_stitch([[0, 2], [1]], [x, y]),
    (2, 2),
    (1, 2),
    loops=NOT_REVERSE,
)
row("diag", la.diag, (3,), mixes=True)
row("diag_part", la.diag_part, (3, 3), mixes=True)
row("band_part", lambda x: la.band_part(x, 1, 0), (3, 3), mixes=True)
row("trace", la.trace, (3, 3))

row("matmul", tf.matmul, ("n", 3), (3, 2))
row("transposed matmul", lambda x, y: tf.matmul(x, y, True, True), (3, "n"), (2, 3), mixes=True)
row("batched matmul", tf.matmul, ("n", 2, 3), (1, 3, 2))
row("matvec", la.matvec, ("n", 3), (3,))
row("tensordot", lambda x, y: tf.tensordot(x, y, 1), ("n", 2, 3), (3, 2))
row("einsum", lambda x, y: tf.einsum("abc,cd->abd", x, y), ("n", 2, 2), (2, 2))
row("elementwise einsum", lambda x, y: tf.einsum("ab,b->ab", x, y), ("n", 2), (2,))
row("einsum with a lone axis", lambda x, y: tf.einsum("ab,c->ac", x, y), ("n", 2), (2,))
row("matmul of two batches", lambda x, y: tf.matmul(x, y, adjoint_b=True), (2, 3, "n"), (2, 2, "n"))
row("matmul stretched both ways", tf.matmul, ("n", 1, 2, 3), (2, 3, 2))
row(
    "attention scores",
    lambda x, y: tf.einsum("bqhd,bkhd->bhqk", x, y),
    (2, "n", 2, 3),
    (2, 2, 2, 3),
)
row(
    "einsum with an ellipsis",
    lambda x, y: tf.einsum("...c,cde->...ed", x, y),
    ("n", 2, 3),
    (3, 2, 2),
)
row("outer product", lambda x, y: tf.einsum("a,b->ba", x, y), ("n",), (2,))
row(
    "einsum with a diagonal",
    lambda x, y: tf.einsum("aa,ba->b", x, y),
    (2, 2),
    ("n", 2),
    second_order=False,
    loops=NOT_FORWARD,
)
row("cross", la.cross, (2, 3), (2, 3))
row("cholesky", lambda x: la.cholesky(spd(x)), (3, 3), **NO_HALF, mixes=True)
row("inverse", lambda x: la.inv(spd(x)), (3, 3), half=(tf.float16,), roundings=3, mixes=True)
row("determinant", lambda x: la.det(spd(x)), (3, 3), **NO_HALF, xla=False, loops=EXAMPLES)
row("solve", lambda x, y: la.solve(spd(x), y), (3, 3), (3, 2), **NO_HALF, mixes=True)
row(
    "triangular_solve",
    lambda x, y: la.triangular_solve(spd(x), y),
    (3, 3),
    (3, 2),
    **NO_HALF,
    mixes=True,
)
row("eigenvalues", lambda x: la.eigh(spd(x))[0], (3, 3), **NO_HALF, xla=False, mixes=True)
row(
    "singular values",
    lambda x: la.svd(x)[0],
    (3, 3),
    **NO_HALF,
    xla=False,
    loops=EXAMPLES,
    mixes=True,
)
row("qr", lambda x: la.qr(x)[1], (3, 3), half=(tf.float16,), xla=False, loops=EXAMPLES, mixes=True)

for channels in (1, 2, 8):
    image = ("n", 3, 3, channels)
    row(
        f"conv2d, {channels} channels",
        lambda x, w: nn.conv2d(x, w, 1, "SAME"),
        image,
        (2, 2, channels, channels),
    )
    row(
        f"depthwise, {channels} channels",
        lambda x, w: nn.depthwise_conv2d(x, w, [1] * 4, "SAME"),
        image,
        (2, 2, channels, 1),
    )
row("strided conv1d", lambda x, w: nn.conv1d(x, w, 2, "VALID"), ("n", 5, 2), (3, 2, 2))
row("conv3d", lambda x, w: nn.conv3d(x, w, [1] * 5, "VALID"), ("n", 2, 2, 3, 1), (2, 2, 2, 1, 2))
row(
    "conv2d_transpose",
    lambda x, w: nn.conv2d_transpose(x, w, [rows_of(x), 4, 4, 1], 2),
    ("n", 2, 2, 2),
    (2, 2, 1, 2),
)
row(
    "dilated conv2d, padded by hand",
    lambda x, w: (
        nn.conv2d(x, w, 1, [[0, 0], [1, 0], [0, 1], [0, 0]]) + nn.atrous_conv2d(x, w, 2, "SAME")
    ),
    ("n", 3, 3, 2),
    (2, 2, 2, 2),
)
row(
    "conv3d_transpose",
    lambda x, w: nn.conv3d_transpose(x, w, [rows_of(x), 2, 2, 4, 1], 2),
    ("n", 1, 1, 2, 2),
    (2, 2, 2, 1, 2),
)
row(
    "separable_conv2d",
    lambda x, w, v: nn.separable_conv2d(x, w, v, [1, 2, 2, 1], "SAME"),
    ("n", 3, 3, 2),
    (2, 2, 2, 2),
    (1, 1, 4, 2),
)
row("avg_pool", lambda x: nn.avg_pool2d(x, 3, 1, "SAME"), ("n", 4, 4, 1))
row("max_pool", lambda x: nn.max_pool2d(x, 2, 2, "VALID"), (2, 4, 4, 1))
row("depth_to_space", lambda x: nn.depth_to_space(x, 2), ("n", 1, 1, 4))
row(
    "extract_patches",
    lambda x: tf.image.extract_patches(x, [1, 2, 2, 1], [1] * 4, [1] * 4, "VALID"),
    (2, 3, 3, 1),
    xla=False,
)
for method in ("bilinear", "nearest"):
    row(
        f"resize {method}",
        lambda x, method=method: tf.cast(tf.image.resize(x, [96, 96], method), x.dtype),
        (1, 2, 2, 1),
        second_order=False,
        dtype=tf.float32,
        xla=False,
    )
row(
    "batch_normalization",
    lambda x, g, b: nn.batch_normalization(x, *nn.moments(x, [0]), b, g, 1e-3),
    ("n", 2),
    (2,),
    (2,),
    roundings=2,
    mixes=True,
)


def normalized(x, scale, shift, axes, centered=True):
    """As Keras's layers do it: in float32, if the input is narrower."""
    dtype = tf.float32 if x.dtype.size == 2 else x.dtype
    wide, scale, shift = (tf.cast(each, dtype) for each in (x, scale, shift))
    wide -= tf.reduce_mean(wide, axes, True) if centered else 0
    inverse = m.rsqrt(tf.reduce_mean(tf.square(wide), axes, True) + 1e-3)
    return tf.cast(wide * inverse * scale + shift, x.dtype)


row("layer norm", lambda *xs: normalized(*xs, [-1]), ("n", 8), (8,), (8,))
row("RMS norm", lambda *xs: normalized(*xs, [-1], centered=False), ("n", 8), (8,), (8,))
row(
    "batch norm and ReLU",
    lambda *xs: nn.relu(normalized(*xs, [0, 1])),
    ("n", 2, 4),
    (4,),
    (4,),
    mixes=True,
)
row(
    "softmax cross entropy",
    lambda x: nn.softmax_cross_entropy_with_logits(tf.one_hot(first_rows(x), 3, dtype=x.dtype), x),
    ("n", 3),
)
row(
    "sparse cross entropy",
    lambda x: nn.sparse_softmax_cross_entropy_with_logits(first_rows(x), x),
    ("n", 3),
)
row(
    "sigmoid cross entropy",
    lambda x: nn.sigmoid_cross_entropy_with_logits(tf.ones_like(x), x),
    ("n", 2),
)
row(
    "avg_pool3d",
    lambda x: nn.avg_pool3d(x, 2, 1, "SAME"),
    ("n", 2, 2, 2, 1),
    dtype=tf.float32,
    second_order=False,
    half=(tf.bfloat16,),
)
row(
    "dilated depthwise",
    lambda x, w: nn.depthwise_conv2d(x, w, [1] * 4, "SAME", dilations=[2, 2]),
    ("n", 3, 3, 1),
    (2, 2, 1, 2),
)
row(
    "a curve of every op that can be in one",
    lambda x: tf.raw_ops.RealDiv(
        x=tf.raw_ops.Add(x=m.erf(tf.identity(-x)), y=m.erfc(x**3) * 2) - tf.square(tf.sigmoid(x)),
        y=tf.constant(-2, x.dtype),
    ),
    ("n", 2),
    roundings=2,
)
row(
    "map_fn",
    lambda x, y: tf.map_fn(lambda each: tf.sin(each) * y, x),
    (5, 2),
    (2,),
    xla=False,
    mixes=True,
)
row(
    "cond",
    lambda x, y: tf.cond(x[0, 0] > -2, lambda: x * y * y, lambda: x),
    ("n", 2),
    (2,),
    loops=EXAMPLES,
)
row(
    "old arithmetic",
    lambda x: tf.raw_ops.Div(x=tf.raw_ops.Add(x=tf.sigmoid(x), y=x), y=tf.constant(2, x.dtype)),
    ("n", 2),
)
row(
    "old sum and quotient",
    lambda x, y: tf.raw_ops.Div(x=tf.raw_ops.Add(x=x, y=y), y=tf.constant(2, x.dtype)),
    ("n", 2),
    (2,),
)
row("old batched matmul", lambda x, y: tf.raw_ops.BatchMatMul(x=x, y=y), (2, "n", 3), (2, 3, 2))
row(
    "matmul with a result dtype",
    lambda x, y: tf.raw_ops.BatchMatMulV3(x=x, y=y, Tout=x.dtype),
    ("n", 2, 3),
    (3, 2),
    half=(tf.bfloat16,),
    loops=NOT_REVERSE,
)
row(
    "pads that keep the batch",
    lambda x: tf.pad(tf.pad(x, [[0, 0], [1, 0]]), [[0, 0], [0, 1]], "SYMMETRIC"),
    ("n", 2),
    loops=EVERY_WAY,
)
row(
    "transpose and back",
    lambda x: tf.transpose(tf.broadcast_to(tf.transpose(x), [2, 2, rows_of(x)])),
    ("n", 2),
)
row(
    "depthwise transposed",
    lambda x, w: nn.depthwise_conv2d_backprop_input([rows_of(x), 2, 2, 1], w, x, [1] * 4, "SAME"),
    ("n", 2, 2, 2),
    (2, 2, 1, 2),
)
for name, kernel in (
    ("conv2d", tf.raw_ops.Conv2DBackpropFilter),
    ("depthwise", tf.raw_ops.DepthwiseConv2dNativeBackpropFilter),
):
    row(
        f"{name} filter gradient",
        lambda x, y, f=kernel: f(
            input=x, filter_sizes=[2, 2, 1, 2], out_backprop=y, strides=[1] * 4, padding="VALID"
        ),
        (2, 3, 3, 1),
        (2, 2, 2, 2),
        loops=EXAMPLES if name == "conv2d" else (),
        mixes=True,
    )
row(
    "conv3d filter gradient",
    lambda x, y: tf.raw_ops.Conv3DBackpropFilterV2(
        input=x, filter_sizes=[1, 2, 2, 1, 2], out_backprop=y, strides=[1] * 5, padding="VALID"
    ),
    (2, 1, 3, 3, 1),
    (2, 1, 2, 2, 2),
    loops=EXAMPLES,
)
row(
    "max_pool3d",
    lambda x: nn.max_pool3d(x, 2, 2, "VALID"),
    (2, 2, 2, 2, 1),
    low=-8,
    high=8,
    dtype=tf.float32,
    half=(tf.bfloat16,),
    second_order=False,
)
row(
    "bias_add with channels first", lambda x, b: nn.bias_add(x, b, "NCDHW"), ("n", 2, 2, 1, 2), (2,)
)
