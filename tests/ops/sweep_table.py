"""Ops on inputs that break a rule's assumptions, and the ops that op_table.py has no row for.

Where a point lies on a kink, the function moves its inputs so as to stay on it: a tie is one input
used twice. So a derivative exists, and differences can find it.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tests.ops.op_table import EXAMPLES, NOT_FORWARD, NOT_REVERSE


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    name: str
    function: Callable
    arrays: tuple
    dtype: str = "float64"
    raises: tuple = ()  # The checks that must end in an error, for lack of a rule.
    whole_jacobian: bool = False  # Whether `jvp` must warn that it computes the whole Jacobian.
    jacobians: bool = False  # Whether to check Jacobians as for a `Row`, which has the next two.
    loops: tuple = ()
    mixes: bool = False

    def inputs(self):
        return [tf.constant(np.asarray(each), self.dtype) for each in self.arrays]


def uniform(*shape, low=-1.0, high=1.0, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape)


def positive(*shape, seed=0):
    return uniform(*shape, low=0.2, high=0.8, seed=seed)


def spaced(*shape):
    """Values so far apart that a float32 step changes no maximum."""
    return np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape) / 10


def spd(x):
    return tf.matmul(x, x, adjoint_b=True) + tf.eye(x.shape[-1], dtype=x.dtype)


CASES = []


def case(name, function, *arrays, **options):
    CASES.append(Case(name, function, arrays, **options))


def of_complex(function):
    return lambda *xs: function(*(tf.complex(x[0], x[1]) for x in xs))


m, nn, la, raw, image = tf.math, tf.nn, tf.linalg, tf.raw_ops, tf.image
SINGLE = {"dtype": "float32"}
FIRST_ONLY = {"raises": ("second order",), "whole_jacobian": True}
NO_RULE = {"raises": ("first order", "second order", "forward")}

# Zeros.
case("polynomial at 0", lambda x: x ** tf.constant([0, 1, 2, 3], x.dtype), [0.0])
case("log squared at 1", lambda x: m.log(x) ** 2, [1.0])
for name in ("xdivy", "xlogy", "xlog1py", "multiply", "divide", "divide_no_nan"):
    case(f"{name} of 0", getattr(m, name), [0.0, 0.5], [0.7, 0.4])
case("multiply_no_nan by 0", m.multiply_no_nan, [0.7, 0.0], [0.0, 0.0])
ZEROS = [[0.5, 0, 2, 3, 1.5], [0, 2, 0, 1, 3], [0, 0, 0, 2, 1]]
case("product with zeros", lambda x: m.reduce_prod(x, 1), ZEROS)
for exclusive, reverse in itertools.product([False, True], repeat=2):
    options = {"axis": -1, "exclusive": exclusive, "reverse": reverse}
    for name in ("cumprod", "cumsum", "cumulative_logsumexp"):
        case(
            f"{name} {options}", lambda x, n=name, o=options: getattr(m, n)(x, **o), ZEROS
        ) if not (exclusive and "log" in name) else None
case(
    "exclusive cumulative_logsumexp", lambda x: m.cumulative_logsumexp(x, exclusive=True)[1:], ZEROS
)
case("segment_prod with zeros", lambda x: m.segment_prod(tf.transpose(x), [0, 0, 0, 2, 2]), ZEROS)
case(
    "unsorted_segment_prod with zeros",
    lambda x: m.unsorted_segment_prod(x, [[1, 1, -1, 0, 1]] * 3, 3),
    ZEROS,
)
case("determinant of a singular matrix", la.det, [[1.0, 2, 3], [2, 4, 6], [1, 0, 1]])
case(
    "cross entropy with free labels",
    lambda z, y: nn.softmax_cross_entropy_with_logits(y, z),
    uniform(2, 3),
    [[0, 3, 0], [0, 0, 0]],
)
case(
    "cross entropy's second output",
    lambda z, y: raw.SoftmaxCrossEntropyWithLogits(features=z, labels=y),
    uniform(2, 3),
    positive(1, 3),
)
case(
    "sparse cross entropy's second output",
    lambda z: raw.SparseSoftmaxCrossEntropyWithLogits(features=z, labels=[2, 0]),
    uniform(2, 3),
)
for name in ("bessel_i1", "bessel_i1e", "bessel_j1", "bessel_j0", "bessel_i0"):
    case(f"{name} at 0", getattr(m.special, name), [0.0, 0.6]) if name != "bessel_i1e" else None

case(
    "cumulative_logsumexp at a zero cotangent",
    lambda x, w: m.cumulative_logsumexp(x) * w,
    uniform(3),
    [0, 1, 0],
)
case("moments", lambda x: list(nn.moments(x, [0])), ZEROS)

# Ties.
twice = lambda x, axis=0: tf.concat([x, x], axis)
for name in ("max", "min"):
    case(
        f"reduce_{name} of ties",
        lambda x, n=name: getattr(m, f"reduce_{n}")(twice(x), 0),
        uniform(2, 3),
    )
    case(f"{name}imum of a tie", lambda x, n=name: getattr(m, f"{n}imum")(x, x + 0), uniform(3))
    case(
        f"segment_{name} of ties",
        lambda x, n=name: getattr(m, f"segment_{n}")(twice(x), [0, 0, 0, 2]),
        uniform(2, 3),
    )
    case(
        f"unsorted_segment_{name} of ties",
        lambda x, n=name: getattr(m, f"unsorted_segment_{n}")(twice(x), [1, -1, 1, 0], 2),
        uniform(2, 3),
    )
    case(
        f"scatter {name} of ties",
        lambda x, y, n=name: getattr(tf, f"tensor_scatter_nd_{n}")(
            x, [[0], [1], [0], [1]], twice(y)
        ),
        uniform(3, 2),
        uniform(2, 2),
    )
case("top_k of ties", lambda x: m.top_k(twice(x), 3)[0], uniform(3))
case("nth element of ties", lambda x: raw.NthElement(input=twice(x), n=2), uniform(3))
case("approx_max_k", lambda x: m.approx_max_k(x, 2)[0], spaced(2, 4), **SINGLE)
case(
    "unique of ties",
    lambda x: [tf.unique(twice(x))[0], tf.unique_with_counts(twice(x))[0]],
    uniform(3),
)
case(
    "unique rows",
    lambda x: [
        raw.UniqueV2(x=twice(x), axis=[0])[0],
        raw.UniqueWithCountsV2(x=twice(x, 1), axis=[1])[0],
    ],
    uniform(2, 3),
)
for padding in ("SAME", "VALID"):
    case(
        f"max_pool of ties, {padding}",
        lambda x, p=padding: nn.max_pool2d(tf.repeat(x, 2, 2), 3, [1, 2], p),
        uniform(1, 4, 3, 2),
    )
    case(
        f"max_pool3d of ties, {padding}",
        lambda x, p=padding: nn.max_pool3d(tf.repeat(x, 2, 1), [3, 2, 2], [2, 1, 2], p),
        spaced(1, 2, 3, 3, 2),
        **SINGLE,
    )
    case(
        f"avg_pool3d, {padding}",
        lambda x, p=padding: nn.avg_pool3d(x, 2, [1, 2, 2], p),
        uniform(1, 2, 3, 3, 1),
        **SINGLE,
    )
    case(
        f"dilation, {padding}",
        lambda x, w, p=padding: nn.dilation2d(x, w, [1, 2, 1, 1], p, "NHWC", [1, 1, 2, 1]),
        uniform(1, 4, 5, 2),
        uniform(2, 3, 2),
    )
    case(
        f"patches, {padding}",
        lambda x, p=padding: image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 2, 1, 1], p),
        uniform(2, 5, 4, 1),
    )
    case(
        f"volume patches, {padding}",
        lambda x, p=padding: tf.extract_volume_patches(x, [1, 2, 2, 1, 1], [1, 1, 2, 1, 1], p),
        uniform(1, 2, 3, 2, 1),
    )
case(
    "max_pool padded by hand",
    lambda x: nn.max_pool2d(x, 3, 2, [[0, 0], [2, 0], [0, 1], [0, 0]]),
    uniform(1, 4, 4, 1),
)
case(
    "max_pool by tensors",
    lambda x: raw.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], strides=[1] * 4, padding="SAME"),
    uniform(1, 3, 3, 1),
)
for flag in (False, True):
    case(
        f"max_pool_with_argmax, {flag}",
        lambda x, f=flag: nn.max_pool_with_argmax(x, 2, 1, "SAME", include_batch_in_index=f),
        uniform(2, 3, 3, 2),
    )
for name in ("avg", "max"):
    case(
        f"fractional_{name}_pool",
        lambda x, n=name: getattr(nn, f"fractional_{n}_pool")(x, [1, 1.5, 1.5, 1], seed=1)[0],
        uniform(1, 5, 5, 1),
        **FIRST_ONLY,
    )

# Repeated and missing indices.
case(
    "scatter update of one place twice",
    lambda x, y: tf.tensor_scatter_nd_update(x, [[1], [0], [1]], y),
    uniform(3, 2),
    uniform(3, 2, seed=1),
)
case(
    "scatter subtract",
    lambda x, y: tf.tensor_scatter_nd_sub(x, [[1], [1]], y),
    uniform(3),
    uniform(2),
)
case(
    "stitch of one place twice",
    lambda x, y: tf.dynamic_stitch([[0, 1], [[1, 2]]], [x, y]),
    uniform(2, 2),
    uniform(1, 2, 2),
)
case(
    "parallel stitch",
    lambda x, y: raw.ParallelDynamicStitch(indices=[[0, 2], [1]], data=[x, y]),
    uniform(2),
    uniform(1),
)
case("partition", lambda x: tf.dynamic_partition(x, [2, 0, 2], 3), uniform(3, 2))
case(
    "gather on the last axis",
    lambda x: tf.gather(x, [[2, 2], [0, 1]], axis=-1, batch_dims=1),
    uniform(2, 2, 3),
)
case("old gather", lambda x: raw.Gather(params=x, indices=[1, 1]), uniform(2, 2))
case("segment mean with a gap", lambda x: m.segment_mean(x, [0, 0, 3]), uniform(3, 2))
for name in ("sum", "mean", "sqrt_n"):
    case(
        f"unsorted_segment_{name} with a gap",
        lambda x, n=name: getattr(m, f"unsorted_segment_{n}")(x, [2, -1, 2], 4),
        uniform(3, 2),
    )
    for count in (None, 5):
        case(
            f"sparse segment_{name}, {count} segments",
            lambda x, n=name, c=count: getattr(tf.sparse, f"segment_{n}")(
                x, [1, 1, 0], [0, 0, 2], c
            ),
            uniform(3, 2),
        )
case("bincount", lambda w: raw.Bincount(arr=[0, 2, 2, 7], size=4, weights=w), uniform(4))
case(
    "bincount by rows",
    lambda w: m.bincount([[0, 2], [1, 1]], w, maxlength=2, axis=-1),
    uniform(2, 2),
)
case("one_hot", lambda on, off: tf.one_hot([0, -1, 2], 3, on, off, axis=0), 0.8, 0.1)
case("range", lambda start, step: tf.range(start, 2, step), 0.1, 0.45)

# Fillers and layouts.
case(
    "pad with a value",
    lambda x, c: tf.pad(x, [[1, 0], [0, 2]], constant_values=c),
    uniform(2, 2),
    0.3,
)
case("symmetric pad", lambda x: tf.pad(x, [[2, 1], [0, 2]], "SYMMETRIC"), uniform(2, 2))
for align in ("RIGHT_LEFT", "LEFT_RIGHT"):
    band = {"k": (-1, 1), "align": align}
    case(
        f"diag of a band, {align}",
        lambda x, c, b=band: la.diag(x, padding_value=c, **b),
        uniform(3, 3),
        0.3,
    )
    case(
        f"diag_part of a band, {align}",
        lambda x, c, b=band: la.diag_part(x, padding_value=c, **b),
        uniform(3, 4),
        0.3,
    )
    case(
        f"set_diag of a band, {align}",
        lambda x, d, b=band: la.set_diag(x, d, **b),
        uniform(3, 4),
        uniform(3, 3),
    )
case(
    "old diagonals",
    lambda x: [
        la.tensor_diag(x),
        la.tensor_diag_part(x),
        raw.MatrixDiag(diagonal=x),
        raw.MatrixDiagPart(input=x),
        raw.MatrixSetDiag(input=x, diagonal=x[0]),
    ],
    uniform(2, 2),
)
case("reverse_sequence", lambda x: tf.reverse_sequence(x, [2, 3], 1), uniform(2, 3))
case("space_to_depth", lambda x: nn.space_to_depth(x, 2), uniform(1, 2, 2, 1))
case(
    "space and batch",
    lambda x: raw.BatchToSpace(
        input=raw.SpaceToBatch(input=x, paddings=[[1, 0], [0, 1]], block_size=2) ** 2,
        crops=[[0, 1], [0, 0]],
        block_size=2,
    ),
    uniform(1, 3, 3, 1),
)
case(
    "strided update",
    lambda x, y: raw.TensorStridedSliceUpdate(input=x, begin=[0], end=[3], strides=[2], value=y),
    uniform(3, 2),
    uniform(2, 2),
)
case(
    "old select",
    lambda x, y: raw.Select(condition=[True, False], x=x, y=y),
    uniform(2, 2),
    uniform(2, 2, seed=1),
)
case(
    "fused clip",
    lambda x, a, b: raw.ClipByValue(t=x, clip_value_min=a, clip_value_max=b),
    [-1, 0, 1],
    -0.5,
    0.5,
)
case(
    "old arithmetic",
    lambda x, y: [
        raw.Add(x=x, y=y),
        raw.Div(x=x, y=y),
        raw.Inv(x=x),
        raw.BiasAddV1(value=x, bias=y),
        raw.Concat(concat_dim=0, values=[x, x]),
        raw.Reverse(tensor=x, dims=[True, False]),
    ],
    positive(2, 2),
    positive(2),
)
case(
    "remainders",
    lambda x, y: [raw.Mod(x=x, y=y), tf.truncatemod(x, y), m.floormod(x, y), m.nextafter(x, y)],
    [-2.3, 1.9],
    [0.7, -0.6],
)
case(
    "copies",
    lambda x: [
        raw.DeepCopy(x=x),
        raw.Snapshot(input=x),
        raw.GuaranteeConst(input=x),
        tf.ensure_shape(x, [2]),
        tf.debugging.check_numerics(x, ""),
        raw.CheckNumericsV2(tensor=x, message=""),
        raw.PlaceholderWithDefault(input=x, shape=[2]),
    ],
    uniform(2),
)
case(
    "steps",
    lambda x: (
        x
        * (
            tf.floor(x)
            + m.ceil(x)
            + tf.round(x)
            + m.rint(x)
            + tf.sign(x)
            + x // 0.3
            + tf.truncatediv(x, 0.3)
        )
    ),
    [0.4, -1.3],
)
case("isotonic regression", lambda x: nn.isotonic_regression(x)[0], [0.3, 0.9, 0.1, 0.2])

# Special functions.
for name in (
    "bessel_i0",
    "bessel_i0e",
    "bessel_i1",
    "bessel_i1e",
    "bessel_j0",
    "bessel_j1",
    "bessel_k0",
    "bessel_k0e",
    "bessel_k1",
    "bessel_k1e",
    "bessel_y0",
    "bessel_y1",
    "dawsn",
    "expint",
    "fresnel_cos",
    "fresnel_sin",
    "spence",
):
    case(name, getattr(m.special, name), [0.4, 1.7])
case("spence at 1", m.special.spence, [1.0])
case("ndtri", m.ndtri, positive(3))
for name in ("igamma", "igammac"):
    case(
        f"{name} by x",
        lambda x, n=name: getattr(m, n)(tf.constant([[1.0], [2.5]], x.dtype), x),
        positive(2),
    )
    case(
        f"{name} by both",
        getattr(m, name),
        positive(2) + 1,
        positive(2, 1),
        raises=("second order",),
    )
case("zeta", lambda q: m.zeta(tf.constant(2.5, q.dtype), q), positive(2))
case("zeta by its exponent", m.zeta, positive(2) + 2, positive(2), **NO_RULE)
case("polygamma", lambda x: m.polygamma(tf.constant(1, x.dtype), x), positive(2))
case("betainc", lambda x: m.betainc(*[tf.constant(1.5, x.dtype)] * 2, x), positive(2))
case("betainc by a", m.betainc, positive(2), positive(2) + 1, positive(2, seed=1), **NO_RULE)

# Complex numbers.
for name in (
    "abs",
    "acos",
    "acosh",
    "angle",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "conj",
    "cos",
    "cosh",
    "exp",
    "expm1",
    "log",
    "log1p",
    "reciprocal",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "cumprod",
    "reduce_prod",
    "reduce_euclidean_norm",
    "reduce_mean",
):
    case(f"complex {name}", of_complex(getattr(m, name)), uniform(2, 4))
for name in (
    "divide",
    "divide_no_nan",
    "multiply",
    "multiply_no_nan",
    "pow",
    "squared_difference",
    "xdivy",
    "xlogy",
    "xlog1py",
):
    case(f"complex {name}", of_complex(getattr(m, name)), uniform(2, 3), uniform(2, 2, 1))
case(
    "complex products",
    of_complex(
        lambda a, b: [
            tf.matmul(a, b, adjoint_a=True),
            tf.einsum("ij,jk->ik", a, b),
            la.adjoint(a),
            raw.BatchMatMul(x=a[None], y=b[None], adj_y=True),
            raw.BatchMatMulV3(x=a[None], y=b, Tout=a.dtype),
        ]
    ),
    uniform(2, 2, 2),
    uniform(2, 2, 2, seed=1),
)

# Signals.
for rank, suffix in ((1, ""), (2, "2d"), (3, "3d")):
    for name in ("fft", "ifft"):
        case(name + suffix, of_complex(getattr(tf.signal, name + suffix)), uniform(2, 2, 3, 4))
    for lengths in ([2, 3, 4], [2, 3, 5], [1, 2, 3], [3, 4, 8]):
        real, inverse = (getattr(tf.signal, name + suffix) for name in ("rfft", "irfft"))
        case(
            f"rfft{suffix} to {lengths}",
            lambda x, f=real, n=lengths[-rank:]: f(x, n),
            uniform(2, 3, 5),
        )
        case(
            f"irfft{suffix} to {lengths}",
            of_complex(lambda x, f=inverse, n=lengths[-rank:]: f(x, n)),
            uniform(2, 2, 3, 3),
        )
for kind in (1, 2, 3, 4):
    case(f"dct {kind}", lambda x, k=kind: tf.signal.dct(x, k), uniform(2, 5))

# Images.
IMAGE = positive(2, 4, 5, 2)
for method, antialias, size in itertools.product(
    ("area", "bicubic", "bilinear", "gaussian", "lanczos3", "lanczos5", "mitchellcubic", "nearest"),
    (False, True),
    ([3, 2], [7, 8]),
):
    case(
        f"resize, {method}, {antialias}, {size}",
        lambda x, a=(size, method, False, antialias): image.resize(x, *a),
        IMAGE,
        **SINGLE,
    )
for name, corners in itertools.product(
    ("Area", "Bicubic", "Bilinear", "NearestNeighbor"), (False, True)
):
    case(
        f"old resize, {name}, {corners}",
        lambda x, n=name, c=corners: getattr(raw, f"Resize{n}")(
            images=x, size=[3, 7], align_corners=c
        ),
        IMAGE,
        **SINGLE,
    )
case(
    "resize by its scale",
    lambda x, s: raw.ScaleAndTranslate(images=x, size=[3, 3], scale=s, translation=[0.0, 0]),
    IMAGE,
    [0.7, 0.6],
    **SINGLE,
    **NO_RULE,
)
WARPS = [[0.5, 0, 0.3, 0, 0.5, 0.2, 0, 0], [2.9, 0.8, -6.3, -1.7, 2.3, 1.1, 0.03, -0.02]]
for mode, how in itertools.product(
    ("CONSTANT", "NEAREST", "REFLECT", "WRAP"), ("BILINEAR", "NEAREST")
):
    options = {"output_shape": [5, 6], "interpolation": how, "fill_mode": mode}
    case(
        f"warp, {mode}, {how}",
        lambda x, c, o=options: raw.ImageProjectiveTransformV3(
            images=x, transforms=WARPS, fill_value=c, **o
        ),
        IMAGE,
        0.3,
        **SINGLE,
    )
SHIFT = [[1, 0, 0.45, 0, 1, -0.55, 0, 0]]
case(
    "warp by its transform",
    lambda x, t: raw.ImageProjectiveTransformV2(
        images=x,
        transforms=SHIFT + t * ([1] * 6 + [0.1] * 2),
        output_shape=[3, 4],
        interpolation="BILINEAR",
    ),
    IMAGE,
    np.zeros([1, 8]),
    **SINGLE,
)
BOXES = [[0.1, 0.1, 0.8, 0.85], [0.9, -0.3, 0.2, 0.58]]
for how, size in itertools.product(("bilinear", "nearest"), ([2, 2], [1, 2])):
    case(
        f"crop_and_resize, {how}, {size}",
        lambda x, b, a=([1, 1], size, how): image.crop_and_resize(x, BOXES + b / 4, *a),
        IMAGE,
        np.zeros([2, 4]),
        **SINGLE,
    )
COLORS = [[[0.1, 0.5, 0.8], [0.9, 0.2, 0.4], [0.6, 0.9, 0.2], [0.75, 0.55, 0.25]]]
case("hsv_to_rgb", image.hsv_to_rgb, COLORS)
case("rgb_to_hsv", image.rgb_to_hsv, COLORS)
case(
    "rgb_to_hsv of ties",
    lambda x: image.rgb_to_hsv(tf.gather(x, [[0, 0, 1], [1, 0, 1], [1, 1, 1]])),
    [0.7, 0.3],
)
for name, amount in (("hue", -0.17), ("saturation", 0.6), ("saturation", 1.8), ("contrast", 1.5)):
    case(f"adjust_{name} by {amount}", getattr(image, f"adjust_{name}"), COLORS, amount, **SINGLE)
case(
    "draw_bounding_boxes",
    lambda x: raw.DrawBoundingBoxes(images=x[..., :1], boxes=[BOXES] * 2),
    IMAGE,
    **SINGLE,
    **NO_RULE,
)
case(
    "glimpse",
    lambda x: image.extract_glimpse(x, [2, 2], [[0.0, 0]] * 2),
    IMAGE,
    **SINGLE,
    **NO_RULE,
)
case(
    "local response",
    lambda x: nn.local_response_normalization(x, 1, 1.5, 0.7, 0.6),
    uniform(1, 2, 1, 4),
    **SINGLE,
)
for version, training, rate in itertools.product(("", "V2", "V3"), (False, True), (1.0, 0.3)):
    if version == "V3" or (training and rate == 1):
        fused = lambda x, g, b, mean, variance, v=version, t=training, r=rate: getattr(
            raw, f"FusedBatchNorm{v}"
        )(
            x=x,
            scale=g,
            offset=b,
            mean=mean,
            variance=variance,
            is_training=t,
            exponential_avg_factor=r,
        )[:3]
        case(
            f"fused batch norm {version}, {training}, {rate}",
            fused,
            uniform(2, 2, 1, 2),
            *positive(4, 2),
            **SINGLE,
        )

# Linear algebra.
SQUARE = uniform(2, 3, 3) + 2 * np.eye(3)
for name, function in {
    "inverse": la.inv,
    "determinant": la.det,
    "log determinant": lambda x: la.slogdet(x)[1],
    "square root": la.sqrtm,
    "exponential": lambda x: la.expm(x / 4),
    "lu": lambda x: la.lu(x[:, ::-1])[0],
    "cholesky": lambda x: la.cholesky(spd(x)),
}.items():
    case(name, function, SQUARE)
    case(f"complex {name}", of_complex(function), [SQUARE, uniform(2, 3, 3, seed=1) / 3])
case("eigenvectors", lambda x: la.eigh(spd(x))[1] ** 2, SQUARE)
case("general eigenvalues", lambda x: la.eigvals(x), uniform(3, 3))
for shape in ((3, 2), (2, 3), (3, 3)):
    case(f"svd of {shape}", lambda x: [each**2 for each in la.svd(x)], uniform(*shape))
    case(f"qr of {shape}", lambda x: list(la.qr(x)), uniform(*shape))
for adjoint in (False, True):
    case(f"solve, {adjoint}", lambda a, b, f=adjoint: la.solve(a, b, f), SQUARE, uniform(2, 3, 1))
    case(
        f"triangular solve, {adjoint}",
        lambda a, b, f=adjoint: la.triangular_solve(a, b, False, f),
        SQUARE,
        uniform(3, 2),
    )
    case(
        f"banded solve, {adjoint}",
        lambda a, b, f=adjoint: la.banded_triangular_solve(a, b, adjoint=f),
        positive(2, 3),
        uniform(3, 2),
    )
for shape in ((4, 2), (2, 4)):
    case(
        f"least squares of {shape}",
        lambda a, b: la.lstsq(a, b, 0.1),
        uniform(*shape),
        uniform(shape[0], 1),
    )
BANDS = uniform(3, 4) + np.array([[0], [3], [0]])
case("tridiagonal solve", la.tridiagonal_solve, BANDS, uniform(4, 2))
case("tridiagonal product", la.tridiagonal_matmul, BANDS, uniform(4, 2))
case("einsum of a diagonal", lambda x, y: tf.einsum("aa,ba->b", x, y), uniform(2, 2), uniform(3, 2))
case("einsum of a trace", lambda x: tf.einsum("aab->b", x), uniform(2, 2, 3))
case(
    "product with sparse hints",
    lambda a, b: raw.SparseMatMul(a=a, b=b),
    uniform(2, 3),
    uniform(3, 2),
    **SINGLE,
)


# Sparse and ragged tensors.
def sparse(values, indices=((0, 0), (0, 2), (2, 1))):
    return tf.SparseTensor(indices, values, [3, 3])


def ragged(values):
    return tf.RaggedTensor.from_row_lengths(values, [2, 0, 1])


sp = tf.sparse
for name, function in {
    "to_dense": lambda a, b: sp.to_dense(sparse(a), b[0]),
    "add": lambda a, b: sp.add(sparse(a), sparse(b, [[0, 0], [1, 1], [2, 2]])).values,
    "add dense": lambda a, b: sp.add(sparse(a), b[:, None] * b),
    "matmul": lambda a, b: sp.sparse_dense_matmul(sparse(a), b[:, None], adjoint_a=True),
    "multiply": lambda a, b: (sparse(a) * b).values,
    "divide": lambda a, b: (sparse(a) / b).values,
    "reduce_sum": lambda a, b: sp.reduce_sum(sparse(a * b), 1),
    "reorder": lambda a, b: sp.transpose(sparse(a * b)).values,
    "slice": lambda a, b: sp.slice(sparse(a * b), [0, 1], [3, 2]).values,
    "softmax": lambda a, b: sp.softmax(sparse(a * b)).values,
    "fill_empty_rows": lambda a, b: sp.fill_empty_rows(sparse(a), b[0])[0].values,
    "concat": lambda a, b: sp.concat(1, [sparse(a), sparse(b)]).values,
    "split": lambda a, b: [each.values for each in sp.split(sparse(a * b), 2, 1)],
    "reduce_max": lambda a, b: sp.reduce_max(sparse(a * b), 1),
    "maximum": lambda a, b: sp.maximum(sparse(a), sparse(b)).values,
    "minimum": lambda a, b: sp.minimum(sparse(a), sparse(b)).values,
}.items():
    lacking = NO_RULE if name in ("reduce_max", "maximum", "minimum") else {}
    case(f"sparse {name}", function, uniform(3), positive(3), **lacking)
case("ragged to_tensor", lambda x, c: ragged(x).to_tensor(c), uniform(3), 0.3)
case("ragged to_sparse", lambda x: ragged(x).to_sparse().values, uniform(3))
case("ragged gather", lambda x: tf.gather(ragged(x), [2, 0, 0]).values, uniform(3))
case("ragged map", lambda x: tf.map_fn(tf.sin, ragged(x)).values, uniform(3), **FIRST_ONLY)
case("shuffle", lambda x: tf.random.experimental.stateless_shuffle(x, [1, 2]), uniform(4))
case(
    "truncated normal",
    lambda mean, deviation: tf.random.stateless_parameterized_truncated_normal(
        [2], [1, 2], mean, deviation, *np.array([-50.0, 50.0])
    ),
    0.2,
    0.7,
)

# Older forms, and ops that few programs meet.
case(
    "checks",
    lambda x: raw.CheckNumerics(tensor=x, message="") * raw.CheckNumericsV2(tensor=x, message=""),
    uniform(2),
)
case(
    "scatter without aliasing",
    lambda x: [
        raw.ScatterNdNonAliasingAdd(input=x, indices=[[0]], updates=x[1:2]),
    ],
    uniform(3),
)
case(
    "version 2 of the diagonals",
    lambda x: [
        raw.MatrixDiagV2(diagonal=x, k=1, num_rows=-1, num_cols=-1, padding_value=0),
        raw.MatrixDiagPartV2(input=x, k=1, padding_value=0),
        raw.MatrixSetDiagV2(input=x, diagonal=x[0], k=0),
    ],
    uniform(2, 2),
)
case(
    "fused least squares",
    lambda a, b: raw.MatrixSolveLs(matrix=a, rhs=b, l2_regularizer=0.1),
    uniform(4, 2),
    uniform(4, 1),
)
case(
    "fused CTC",
    lambda z: raw.CTCLoss(
        inputs=z, labels_indices=[[0, 0]], labels_values=[1], sequence_length=[3]
    )[0],
    uniform(3, 1, 3),
    **SINGLE,
    raises=("second order",),
)
for version in ("", "V2"):
    block = getattr(raw, f"BlockLSTM{version}")
    case(
        f"fused LSTM {version}",
        lambda x, w, s, f=block: f(
            seq_len_max=2,
            x=x,
            cs_prev=s,
            h_prev=s,
            w=w,
            wci=s[0],
            wcf=s[0],
            wco=s[0],
            b=w[0],
            use_peephole=True,
        )[-1],
        uniform(2, 1, 1),
        uniform(2, 4),
        uniform(1, 1),
        **SINGLE,
        **FIRST_ONLY,
    )
case(
    "sparse sum's second order",
    lambda g: raw.SparseAddGrad(
        backprop_val_grad=g, a_indices=[[0], [2]], b_indices=[[1]], sum_indices=[[0], [1]]
    ),
    uniform(2),
)

# Backward kernels, as a stock tape inside ours or a custom gradient emits them.
for name in (
    "Elu",
    "LeakyRelu",
    "Relu",
    "Relu6",
    "Selu",
    "Softplus",
    "Softsign",
    "Reciprocal",
    "Rsqrt",
    "Sigmoid",
    "Sqrt",
    "Tanh",
    "Inv",
):
    kernel = getattr(raw, f"{name}Grad")
    first, second = list(inspect.signature(kernel).parameters)[:2]
    case(
        f"{name}Grad",
        lambda x, f=kernel, a=first, b=second: f(**{a: x, b: x**3}),
        uniform(2, 3),
        jacobians=name != "Inv",
    )
case(
    "complex TanhGrad",
    of_complex(lambda y, dy: raw.TanhGrad(y=y, dy=dy)),
    uniform(2, 3),
    uniform(2, 3, seed=1),
)


def stock_gradient(function):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.square(function(x))
        return tape.gradient(y, x)

    return gradient


POOL = {"ksize": [1, 2, 2, 1], "strides": [1, 1, 2, 1], "padding": "SAME"}
for name, function in {
    "max_pool": lambda x: raw.MaxPool(input=x, **POOL),
    "max_pool by tensors": lambda x: raw.MaxPoolV2(input=x, **POOL),
    "max_pool3d": lambda x: nn.max_pool3d(tf.expand_dims(x, -1), 2, 1, "SAME"),
    "avg_pool": lambda x: raw.AvgPool(value=x, **POOL),
    "avg_pool3d": lambda x: nn.avg_pool3d(tf.expand_dims(x, -1), 2, 1, "SAME"),
    "depthwise": lambda x: nn.depthwise_conv2d(x, tf.ones([2, 2, 1, 2]), [1] * 4, "SAME"),
    "bicubic": lambda x: image.resize(x, [3, 3], "bicubic"),
    "bilinear": lambda x: image.resize(x, [3, 3], "bilinear"),
    "nearest": lambda x: image.resize(x, [3, 3], "nearest"),
    "lanczos": lambda x: image.resize(x, [3, 3], "lanczos3"),
    "mirror pad": lambda x: tf.pad(x, [[0, 0], [1, 1], [0, 1], [0, 0]], "REFLECT"),
    "strided slice": lambda x: x[:, ::2],
    **{
        f"sparse segment_{n}": lambda x, n=n: getattr(tf.sparse, f"segment_{n}")(x, [1, 1], [0, 0])
        for n in ("mean", "sqrt_n", "sum")
    },
    **{
        f"fused batch norm {v}": lambda x, v=v: (
            getattr(raw, f"FusedBatchNorm{v}")(
                x=x, scale=[2.0], offset=[1.0], mean=[], variance=[]
            )[0]
            ** 2
        )
        for v in ("", "V2", "V3")
    },
}.items():
    case(
        f"the stock gradient of {name}",
        stock_gradient(function),
        spaced(2, 2, 4, 1),
        **SINGLE,
        jacobians="pool" in name or name in ("bicubic", "bilinear", "nearest", "depthwise"),
    )
PEAKS = IMAGE.astype("float32")
case("bias gradient", lambda x: raw.BiasAddGrad(out_backprop=x), uniform(2, 3))
case(
    "picking at maxima",
    lambda v: raw.MaxPoolGradGrad(
        orig_input=PEAKS, orig_output=raw.MaxPool(input=PEAKS, **POOL), grad=v, **POOL
    ),
    IMAGE,
    **SINGLE,
    jacobians=True,
)

# Ops with a batching rule, or one for the axis of examples, that no `Row` has.
constant = lambda x, value: tf.fill(tf.shape(x), tf.constant(value, x.dtype))
SPECIAL = [getattr(m.special, name) for name in dir(m.special) if not name.startswith("_")]
case(
    "special functions",
    lambda x: sum(f(x) for f in (*SPECIAL, m.ndtri)),
    positive(2, 2),
    jacobians=True,
)
case(
    "special functions of two",
    lambda x: (
        sum(f(constant(x, 2), x) for f in (m.igammac, m.polygamma, m.zeta))
        + m.betainc(constant(x, 2), constant(x, 3), x)
    ),
    positive(2, 2),
    jacobians=True,
    loops=EXAMPLES,
)
case(
    "rare arithmetic",
    lambda x: (
        raw.Inv(x=x) * raw.Mod(x=x, y=constant(x, 3))
        + tf.truncatemod(x, 3) * m.nextafter(x, x + 1) * tf.sign(x)
        + raw.ClipByValue(t=x, clip_value_min=constant(x, 0), clip_value_max=x * x)
    ),
    positive(2, 2),
    jacobians=True,
    loops=EXAMPLES,
)
case(
    "parts of a complex number",
    lambda x: (lambda z: m.angle(z) * m.real(z) + m.imag(m.conj(z)))(tf.complex(x, x * x)),
    positive(2, 2),
    jacobians=True,
)
case(
    "copies in a row",
    lambda x: raw.DeepCopy(
        x=raw.Snapshot(input=raw.GuaranteeConst(input=tf.ensure_shape(x, x.shape)))
    ),
    positive(2, 2),
    jacobians=True,
    loops=EXAMPLES,
)
case(
    "old products",
    lambda x: raw.BatchMatMul(x=x, y=x) + raw.BatchMatMulV3(x=x, y=x, Tout=x.dtype),
    uniform(2, 2, 2),
    jacobians=True,
    loops=NOT_REVERSE,
)
for name, function in {
    "colors": lambda x: image.adjust_hue(
        image.adjust_saturation(image.hsv_to_rgb(image.rgb_to_hsv(x)), 0.9), 0.01
    ),
    "area": lambda x: raw.ResizeArea(images=x, size=[2, 3]),
    "bicubic": lambda x: image.resize(x, [2, 3], "bicubic"),
    "warp": lambda x: (
        raw.ImageProjectiveTransformV3(
            images=x,
            transforms=SHIFT,
            fill_value=0.0,
            output_shape=[2, 2],
            interpolation="BILINEAR",
        )
        + raw.ImageProjectiveTransformV2(
            images=x, transforms=SHIFT, output_shape=[2, 2], interpolation="NEAREST"
        )
    ),
    "tanh": tf.tanh,
    "fused batch norm in inference": lambda x: sum(
        kernel(
            x=x,
            is_training=False,
            **dict.fromkeys(("scale", "offset", "mean", "variance"), (1.0, 2.0, 3.0)),
        )[0]
        for kernel in (raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3)
    ),
    "local response": nn.local_response_normalization,
    "dilation": lambda x: nn.dilation2d(x, tf.zeros([1, 2, 3]), [1] * 4, "SAME", "NHWC", [1] * 4),
    "space_to_depth": lambda x: nn.space_to_depth(x, 2),
    "volume patches": lambda x: tf.extract_volume_patches(
        x[..., None], [1, 1, 2, 2, 1], [1] * 5, "VALID"
    ),
    "top_k": lambda x: m.top_k(x, 2)[0],
    "pad with a value": lambda x: tf.pad(x, [[0, 0], [1, 0], [0, 0], [0, 0]], constant_values=1.0),
}.items():
    loops = {"colors": EXAMPLES, "warp": EXAMPLES}
    loops |= dict.fromkeys(("dilation", "local response", "top_k", "volume patches"), NOT_FORWARD)
    loops["fused batch norm in inference"] = NOT_FORWARD
    case(
        f"a batch through {name}",
        function,
        np.reshape([COLORS, np.flip(COLORS, 1)], [2, 2, 2, 3]),
        **SINGLE,
        jacobians=True,
        loops=loops.get(name, ()),
    )
