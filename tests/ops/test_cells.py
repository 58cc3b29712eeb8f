"""Every row of the op table in half precision: by way of running, kernels and order."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.conftest import Runner
from tests.ops.op_table import LONG, ROWS
from tests.support import HALF, STOCK_TAPE, relative_error

# Three roundings' worth, at first order. A sum of `LONG` terms in half precision is far outside.
LIMITS = {tf.float16: 3 * 2.0**-11, tf.bfloat16: 3 * 2.0**-8}
PARTS = 8  # Each is one program. The time to compile grows faster than a program's length.


def positive(shape, dtype):
    """Numbers that both half dtypes hold exactly, and whose long sums grow."""
    return tf.constant(np.random.default_rng(1).integers(4, 9, shape) / 8, dtype)


def result_of(row, masters, dtype):
    inputs = [tf.cast(x, dtype) for x in masters]
    if dtype in HALF and dtype not in row.half:
        inputs = [tf.cast(x, tf.float32) for x in inputs]
    return tf.reshape(tf.cast(row.function(*inputs), dtype), [-1, 1])


def derivatives(rows, masters, dtype, tape, sizes):
    """The gradient of the weighted results, and a Hessian-vector product of their squares."""
    sources, wide = tf.nest.flatten(masters), masters[0][0].dtype
    weights = tf.concat([positive([size, 1], wide) for size in sizes], 0)
    with tape() as outer:
        outer.watch(sources)
        with tape(persistent=True) as inner:
            inner.watch(sources)
            results = [result_of(*each, dtype) for each in zip(rows, masters, strict=True)]
            y = tf.concat(list(map(tf.ensure_shape, results, [(n, 1) for n in sizes])), 0)
            # Behind a product, an op is handed a cotangent as a half kernel leaves it.
            energy = tf.square(tf.cast(y @ tf.ones([1, 1], dtype), wide) + 1) * weights
        slopes = inner.gradient(energy, sources, unconnected_gradients="zero")
        along = [
            tf.convert_to_tensor(slope) * positive(x.shape, wide) if row.second_order else x
            for row, given in zip(rows, tf.nest.pack_sequence_as(masters, slopes), strict=True)
            for slope, x in zip(given, masters[rows.index(row)], strict=True)
        ]
    first = inner.gradient(y, masters, tf.cast(weights, dtype), "zero")
    second = outer.gradient(along, masters, unconnected_gradients="zero")
    return [
        [list(map(tf.convert_to_tensor, each)) for each in pair]
        for pair in zip(first, second, strict=True)
    ]


@functools.cache
def problem(row, dtype):
    """float32 masters that `dtype` holds exactly, the result's size, and the exact derivatives."""
    inputs = row.inputs(dtype, LONG)
    exact = [tf.cast(x, row.dtype) for x in inputs]
    size = result_of(row, exact, row.dtype).shape[0]
    (expected,) = derivatives([row], [exact], row.dtype, STOCK_TAPE, [size])
    return [tf.cast(x, tf.float32) for x in inputs], size, expected


def misses(rows, dtype, run, tapes):
    """For each row, tape and order whose error is over the limit, how many times over."""
    inputs, sizes, expected = zip(*(problem(row, dtype) for row in rows), strict=True)
    program = lambda xs: {k: derivatives(rows, xs, dtype, tape, sizes) for k, tape in tapes.items()}
    found = {}
    for name, results in run(program, inputs).items():
        for row, *pair in zip(rows, results, expected, strict=True):
            for order, (ours, exact) in enumerate(zip(*pair, strict=True), 1):
                excess = np.max([*map(relative_error, ours, exact)]) / (
                    order * row.roundings * LIMITS[dtype]
                )
                if not excess <= 1:
                    found[row.name, name, order] = round(float(excess), 2)
    return found


@pytest.mark.cells
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(
    ("mode", "turn"), [("eager", 0), ("graph", 1), ("xla", 0), ("xla", 1)], ids=str
)
def test_both_orders_match_float64_with_both_kernels(mode, turn, part):
    """In both half dtypes under XLA. Without it, one runs eagerly and the other in a graph."""
    run, dtype = Runner(mode), HALF[(part + turn) % 2]
    rows = [row for row in ROWS[part::PARTS] if row.xla or run.mode != "xla"]
    tapes = {k: functools.partial(mg.GradientTape, kernels=k) for k in ("float32", "emulated")}
    assert misses(rows, dtype, run, tapes) == {}


@pytest.mark.parametrize(("dtype", "name"), [(tf.float16, "tile"), (tf.bfloat16, "bias_add")])
def test_the_limits_catch_the_stock_tapes_narrow_sums(dtype, name):
    rows = [row for row in ROWS if row.name in (name, "cumsum")]
    found = misses(rows, dtype, lambda function, x: function(x), {"stock": STOCK_TAPE})
    assert {name for name, _, order in found if order == 1} == {row.name for row in rows}


@pytest.mark.cells
@pytest.mark.parametrize("part", range(PARTS))
def test_forward_mode_under_xla_in_half_precision_matches_float64(part):
    rows, dtype = [row for row in ROWS[part::PARTS] if row.xla], HALF[part % 2]
    inputs, _, expected = zip(*(problem(row, dtype) for row in rows), strict=True)

    def pushed(row, masters):
        """Along the gradient's signs, the weighted results change by the sum of its sizes."""
        directions = [
            tf.cast(tf.sign(each), x.dtype)
            for each, x in zip(problem(row, dtype)[2][0], masters, strict=True)
        ]
        tangent = mg.jvp(lambda *xs: result_of(row, xs, dtype), masters, directions)[1]
        return tf.reduce_sum(tf.cast(tangent, "float32") * positive(tangent.shape, "float32"))

    program = lambda inputs: [pushed(*each) for each in zip(rows, inputs, strict=True)]
    found = tf.function(program, jit_compile=True, autograph=False)(inputs)
    errors = {
        row.name: relative_error(ours, sum(np.abs(each).sum() for each in exact[0])) / row.roundings
        for row, ours, exact in zip(rows, found, expected, strict=True)
    }
    assert {name: error for name, error in errors.items() if not error < LIMITS[dtype]} == {}
