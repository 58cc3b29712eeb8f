"""Every function in `keras.ops`: a case, or a reason for having none."""

import inspect

import keras
import numpy as np

from tests.ops.sweep_table import SINGLE, SQUARE, Case, positive, spaced, spd, uniform

ops, image = keras.ops, keras.ops.image
FUNCTIONS = {
    prefix + name: function
    for prefix, module in (("", ops), ("image.", image))
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if not name.startswith("_")
}

# Their results are integers, booleans or constants, or they are no function of a tensor.
WITHOUT_DERIVATIVE = set(
    """all allclose any argmax argmin argpartition argsort bartlett bitwise_and bitwise_invert
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor blackman
    convert_to_numpy count_nonzero ctc_decode custom_gradient digitize dtype empty empty_like equal
    eye gcd grad greater greater_equal hamming hanning identity in_top_k is_tensor isclose isfinite
    isin isinf isnan isneginf isposinf isreal jvp kaiser lcm left_shift less less_equal logical_and
    logical_not logical_or logical_xor matrix_rank multi_hot nanargmax nanargmin ndim nonzero
    not_equal one_hot ones right_shift searchsorted shape signbit size stop_gradient tri
    unravel_index vectorize view zeros""".split()  # noqa: SIM905
)

X, Y, CUBE, IMAGE = positive(3, 4), positive(3, 4, seed=1), uniform(2, 2, 4), positive(1, 6, 6, 3)
SIGNED = uniform(3, 4, low=-4, high=4)
WITH_NAN = lambda x: x + np.where(np.eye(3, 4), np.nan, 0)
WITH_ZEROS = np.where(np.eye(3, 4), 0, X)
CASES = []


def case(name, function, *arrays, **options):
    """`function` takes the Keras function first."""
    if (op := FUNCTIONS.get(name.split(",")[0])) is not None:
        CASES.append(Case(f"keras.ops.{name}", lambda *xs: function(op, *xs), arrays, **options))


def called(names, *arrays, args=(), **options):
    for name in names.split():
        case(name, lambda op, *xs: op(*xs, *args), *arrays, **options)


called(
    """abs absolute celu elu fabs gelu glu hard_shrink hard_sigmoid hard_silu hard_swish hard_tanh
    leaky_relu log_sigmoid relu relu6 selu sigmoid silu soft_shrink softplus softsign sparse_plus
    sparse_sigmoid sparsemax squareplus swish tanh_shrink cbrt""",
    SIGNED,
)
called("cumprod prod", WITH_ZEROS)
called("arccosh", X + 1)
called("cholesky_inverse det inv lu_factor slogdet", SQUARE[0])
called("diagflat vander trapezoid", X[0, :2])
called("view_as_complex", X[0, :2], **SINGLE)
called("dsplit hsplit vsplit split array_split", CUBE, args=(2,))
called("expand_dims repeat roll tile top_k", X, args=(1,))
called("percentile quantile", X, args=(0.3,))
called("correlate cross", X[0, :3], Y[0, :3])
called("dot matmul", X, Y.T)
called("solve solve_triangular", SQUARE[0], X)
called("lstsq", X.T, Y.T)
called("binary_crossentropy categorical_crossentropy cdist polar", X, Y)
called("psnr", X, Y, args=(1.0,))
called("tensordot", X, Y)
called("moments", X, args=([0],))
called("moveaxis swapaxes", X, args=(0, 1))
called("broadcast_to", X, args=((2, 3, 4),))
called("reshape", X, args=((2, 6),))
called("cast saturate_cast", X, args=("float64",))
called("threshold", X, args=(0.5, 2.0))
called("take get_item", X, args=(1,))
called("take_along_axis", X, args=(np.array([[0, 0], [1, 3], [2, 1]]), 1))
called("matrix_power", SQUARE, args=(3,))
called("rearrange", X, args=("a b -> b a",))
called("slice", X, args=((1, 0), (2, 2)))
called("segment_max segment_min segment_prod segment_sum", WITH_ZEROS, args=(np.array([1, 0, 1]),))
called("extract_sequences", X, args=(2, 1))
called("stft", uniform(12), args=(4, 2, 6))
called("depth_to_space", uniform(1, 1, 2, 4), args=(2,))
called("space_to_depth", IMAGE, args=(2,))
called(
    "max_pool average_pool adaptive_average_pool adaptive_max_pool", uniform(1, 5, 5, 1), args=(2,)
)
called("unfold", uniform(1, 2, 3, 3), args=(2,))
called("fold", uniform(1, 4, 4), args=((3, 3), 2))
called("conv depthwise_conv", IMAGE, uniform(2, 2, 3, 2))
called("conv_transpose", IMAGE, uniform(2, 2, 2, 3), args=(2,))
called("separable_conv", IMAGE, uniform(2, 2, 3, 1), uniform(1, 1, 3, 2))
called("dot_product_attention", *uniform(3, 1, 2, 2, 3), **SINGLE)
called("linspace logspace", 0.3, 0.9, args=(4,))
called("geomspace", 0.3, 0.9, args=(4,), **SINGLE)
called("clip", X, 0.3, 0.6)
called("full_like", X, 0.3)
for name in ("column_stack", "concatenate", "dstack", "hstack", "stack", "vstack"):
    case(name, lambda op, *xs: op(list(xs)), X, Y)
for name in ("fft", "fft2", "ifft2", "irfft"):
    case(name, lambda op, *xs: op(xs), X, Y)
for name in (
    "nancumprod",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmedian",
    "nanmin",
    "nanprod",
    "nanstd",
    "nansum",
    "nanvar",
):
    case(name, lambda op, x: op(WITH_NAN(x), axis=1), X)
for name in ("nanpercentile", "nanquantile"):
    case(name, lambda op, x: op(WITH_NAN(x), 0.3, axis=1), X)
case("nan_to_num", lambda op, x: op(WITH_NAN(x)), X)
for name in ("cholesky", "logdet"):
    case(name, lambda op, x: op(spd(x)), SQUARE)
case("eig", lambda op, x: ops.sum(ops.real(op(x)[0]) ** 3), SQUARE[0], **SINGLE)  # In no order.
case("eigh", lambda op, x: op(spd(x))[0], SQUARE[0])
case("svd", lambda op, x: op(x, full_matrices=False)[1], X)
for mode in ("constant", "reflect", "symmetric"):
    case(f"pad, {mode}", lambda op, x, mode=mode: op(x, [[1, 2], [2, 0]], mode), X)
for order in (1, 2, 3, np.inf):
    case(f"norm, {order}", lambda op, x, order=order: op(x, order, axis=1), SIGNED)
for name in ("binary_crossentropy", "categorical_crossentropy"):
    case(f"{name}, logits", lambda op, y, z: op(y, z, from_logits=True), 3 * X, SIGNED)
for flag in (False, True):
    case(
        f"sparse_categorical_crossentropy, {flag}",
        lambda op, z, flag=flag: op(np.array([0, 3, 1]), z, flag),
        X,
    )
case("arange", lambda op, start: op(start, 2, 0.45), 0.1)
case("associative_scan", lambda op, x: op(ops.multiply, x), WITH_ZEROS)
case("batch_normalization", lambda op, x, a, b: op(x, a, b, -1), X, Y[0], Y[1])
case("bincount", lambda op, w: op(np.array([0, 2, 2, 1]), w), X[0])
case("cond", lambda op, x: op(True, lambda: x * x, lambda: x), X)
case(
    "ctc_loss",
    lambda op, z: op(np.array([[1, 2]]), z, np.array([2]), np.array([4])),
    uniform(1, 4, 3),
    **SINGLE,
    whole_jacobian=True,
)
case("einsum", lambda op, x, y: op("ab,cb->ac", x, y), X, Y)
case("fori_loop", lambda op, x: op(0, 2, lambda i, y: ops.sin(y) * x, x), X)
case("full", lambda op, x: op((2,), x, "float64"), 0.3)
case("gammainc", lambda op, x: op(ops.convert_to_tensor(Y), x), X)
case("histogram", lambda op, x: op(x, 3)[1], X[0])
case("istft", lambda op, *xs: op(xs, 4, 2, 6), X, Y)
case("ldexp", lambda op, x: op(x, 3), X)
case("map", lambda op, x: op(ops.sin, x), X)
case("meshgrid", lambda op, x, y: op(x, y), X[0], Y[0])
case("scan", lambda op, x: op(lambda c, y: (c * y, c + y), x[0], x), X)
case("scatter", lambda op, x: op([[0], [2], [0]], x, (3, 4)), X)
for reduction in (None, "add", "max", "min", "mul"):
    case(
        f"scatter_update, {reduction}",
        lambda op, x, y, r=reduction: op(x, [[0], [2], [0]], y, *[r] * bool(r)),
        X,
        Y,
    )
case("select", lambda op, x, y: op([x > 0.6, x > 0.4], [x, y * x]), X, Y)
case("slice_update", lambda op, x, y: op(x, (1, 1), y[:2, :2]), X, Y)
case("switch", lambda op, x: op(1, [ops.sin, ops.cos], x), X)
case("vectorized_map", lambda op, x: op(ops.sin, x), X)
case("where", lambda op, x, y: op(x > 0, ops.sqrt(x), y), SIGNED, Y)
case("while_loop", lambda op, x: op(lambda i, y: i < 2, lambda i, y: (i + 1, y * x), (0, x))[1], X)

ZOOM = np.array([[0.5, 0, 0.3, 0, 0.5, 0.2, 0, 0]], "float32")
CORNERS = np.array([[[0, 0], [5, 0], [5, 5], [0, 5]]], "float32")
called("image.gaussian_blur image.hsv_to_rgb image.rgb_to_grayscale image.rgb_to_hsv", IMAGE)
called("image.sobel_edges", IMAGE)
called("image.extract_patches", IMAGE, args=(2,))
called("image.extract_patches_3d", uniform(1, 2, 2, 4, 1), args=(2,))
called("image.reconstruct_patches", uniform(1, 2, 2, 4), args=(2,))
called("image.crop_images image.pad_images", IMAGE, args=(1, 1, 1, 1))
called("image.affine_transform", IMAGE, args=(ZOOM,), **SINGLE)
called("image.perspective_transform", IMAGE, args=(CORNERS, CORNERS * 0.7 + 0.4), **SINGLE)
case(
    "image.ssim",
    lambda op, x, y: op(x, y, filter_size=3),
    IMAGE,
    positive(1, 6, 6, 3, seed=1),
    **SINGLE,
)
case("image.elastic_transform", lambda op, x: op(x, 2.0, 1.0, seed=1), IMAGE, **SINGLE)
case(
    "image.scale_and_translate",
    lambda op, x, s, t: op(x, (4, 5), s, t, (0, 1), "cubic"),
    spaced(3, 4),
    [1.3, 0.9],
    [0.2, 0.1],
    **SINGLE,
)
for method in ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5", "area"):
    case(
        f"image.resize, {method}",
        lambda op, x, method=method: op(x, (4, 3), method, True, pad_to_aspect_ratio=True),
        IMAGE,
        **SINGLE,
    )
for mode in ("constant", "nearest", "wrap", "mirror", "reflect"):
    case(
        f"image.map_coordinates, {mode}",
        lambda op, x, c, mode=mode: op(x, c, 1, mode),
        X,
        5 * uniform(2, 6),
    )

_given = {each.name.removeprefix("keras.ops.").split(",")[0] for each in CASES}
for name in sorted(FUNCTIONS.keys() - _given - WITHOUT_DERIVATIVE):
    # The rest take one or two arrays. One that doesn't fails, and needs a case above.
    parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    called(name, *[X, Y][: sum(each.default is each.empty for each in parameters)])
