"""Ops on variables, ops that end a path, and ops that must not end one silently."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from mixedgrad._rules import registry
from tests.support import STOCK_TAPE, assert_close, gradient, normal

pytestmark = pytest.mark.quick

raw = tf.raw_ops
ROWS = tf.constant([[1], [1]])
SEED = {"seed": [1, 2]}
BOX = lambda x: {
    "image_size": [9, 9, 1],
    "bounding_boxes": [[[0, 0, 1.0, 1]]],
    "min_object_covered": x[0],
}
CUTS = {
    **{
        name: lambda x, name=name: getattr(raw, name)(input=x, dimension=0)
        for name in ("ArgMax", "ArgMin")
    },
    **{
        name: lambda x, name=name: getattr(raw, name)(x=x)
        for name in ("Ceil", "Floor", "OnesLike", "Rint", "Round", "ZerosLike")
    },
    **{
        name: lambda x, name=name: getattr(raw, name)(x=x, y=x)
        for name in ("FloorDiv", "TruncateDiv")
    },
    **{
        name: lambda x, name=name: getattr(raw, name)(input=x) for name in ("Rank", "Shape", "Size")
    },
    "ShapeN": lambda x: raw.ShapeN(input=[x])[0],
    "StopGradient": tf.stop_gradient,
    "RandomPoissonV2": lambda x: raw.RandomPoissonV2(shape=[1], rate=x, dtype=x.dtype),
    "StatelessRandomPoisson": lambda x: raw.StatelessRandomPoisson(
        shape=[2], lam=x, dtype=x.dtype, **SEED
    ),
    "StatelessRandomBinomial": lambda x: raw.StatelessRandomBinomial(
        shape=[2], counts=x, probs=x, dtype=x.dtype, **SEED
    ),
    "SampleDistortedBoundingBoxV2": lambda x: raw.SampleDistortedBoundingBoxV2(**BOX(x))[2],
    "StatelessSampleDistortedBoundingBox": lambda x: raw.StatelessSampleDistortedBoundingBox(
        **BOX(x), **SEED
    )[2],
}
ASSIGNMENTS = [name for name, entry in registry._entries.items() if entry.assigns]


def assigned(name, x):
    variable, op = tf.Variable([1.0, 2]), getattr(raw, name)
    slices = {"begin": tf.constant([0]), "end": tf.constant([2]), "strides": tf.constant([1])}
    given = {
        "resource": variable.handle,
        "ref": variable.handle,
        "value": x,
        "updates": x,
        **slices,
    }
    given["indices"] = tf.constant([[0], [1]] if "Nd" in name else [0, 1])
    op(**{key: given[key] for key in inspect.signature(op).parameters if key in given})
    return variable * 1


@pytest.mark.parametrize("name", [*CUTS, *ASSIGNMENTS])
def test_an_op_that_ends_a_path_by_its_nature_is_explained(name):
    x = tf.constant([0.3, 0.6])
    with mg.GradientTape() as tape:
        tape.watch(x)
        y = tf.cast(CUTS[name](x) if name in CUTS else assigned(name, x), "float32") * 2
    assert tape.gradient(y, x) is None
    assert f"{name}: {registry._entries[name].cut}" in tape.explain(y, x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: raw.RandomShuffle(value=x), "RandomShuffle"),
        (lambda x: tf.math.zeta(x + 2, 1.0), "Zeta.*by its input `x`"),
        (
            lambda x: raw.MatrixDiagV2(
                diagonal=[1.0, 2], k=0, num_rows=-1, num_cols=-1, padding_value=x[0]
            ),
            "MatrixDiagV2.*`padding_value`",
        ),
    ],
)
def test_a_missing_rule_raises_though_another_path_is_whole(run_without_xla, function, message):
    x = tf.constant([0.3, 0.6])
    with pytest.raises(LookupError, match=f"{message}.*stop_gradient"):
        run_without_xla(lambda x: gradient(lambda x: function(x) + x, x), x)
    stopped = lambda x: tf.reduce_sum(tf.stop_gradient(function(x))) + x
    assert_close(run_without_xla(lambda x: gradient(stopped, x), x), [1, 1])


@pytest.mark.parametrize("stateful", [False, True])
def test_a_numpy_function_is_a_constant_only_if_it_is_called_one(run_without_xla, stateful):
    sine = lambda x: tf.numpy_function(np.sin, [x], x.dtype, stateful)
    slope = lambda f: run_without_xla(lambda x: gradient(lambda x: f(x) * x, x), tf.constant(1.0))
    with pytest.raises(LookupError, match=r"numpy_function.*stop_gradient.*host_call"):
        slope(sine)
    assert_close(slope(lambda x: tf.stop_gradient(sine(x))), np.sin(1))
    index = lambda x: tf.numpy_function(lambda x: np.int32(3), [x], tf.int32, stateful)
    assert_close(slope(lambda x: tf.cast(index(x), x.dtype)), 3)


@pytest.mark.parametrize("version", ["V2", "V3"])
def test_quantizing_passes_straight_through_though_its_range_is_measured(version):
    bits = {"num_bits": 8} if version == "V3" else {}
    op = getattr(raw, f"QuantizeAndDequantize{version}")
    function = lambda x: op(input=x, input_min=tf.reduce_min(x), input_max=tf.reduce_max(x), **bits)
    assert_close(gradient(function, normal(3)), [1, 1, 1])


@pytest.mark.parametrize(
    "read",
    [
        lambda v: v * 1,
        lambda v: tf.gather(v, [1, 1]),
        lambda v: v.gather_nd(ROWS),
        lambda v: raw.ResourceGather(resource=v.handle, indices=ROWS, dtype=v.dtype, batch_dims=1),
    ],
)
@pytest.mark.parametrize("mode", ["reverse", "forward"])
@pytest.mark.filterwarnings("ignore:.*no batching rule for ScatterNd")
def test_each_way_of_reading_a_variable(run_without_xla, read, mode):
    variable = tf.Variable(tf.zeros([2, 2]))
    columns = [read(tf.Variable(tf.reshape(each, [2, 2]))) for each in tf.eye(4)]
    expected = tf.reshape(tf.stack(columns, -1), [*columns[0].shape, 2, 2])
    assert_close(run_without_xla(lambda: mg.jacobian(read, mode=mode)(variable)), expected)


def test_a_slice_update_that_xla_moves_back_inside(run):
    function = lambda x, y: keras.ops.slice_update(x, [3], y * y) * [1.0, 2, 3, 4]
    x, y = tf.ones(4), tf.constant([1.0, 2])
    assert_close(
        run(lambda x, y: gradient(function, x, y), x, y),
        [np.array([1, 2, 0, 0]), np.array([6, 16])],
    )
    assert_close(run(lambda x, y: mg.jvp(function, (x, y), (x, y))[1], x, y), [1, 2, 6, 32])


def test_every_tensor_list_op():
    def function(x):
        shape = {"element_shape": [-1]}
        kind = {"element_dtype": x.dtype}
        each = [
            raw.TensorListScatter(tensor=x, indices=[1, 0], **shape),
            raw.TensorListScatterV2(tensor=x * 2, indices=[1, 0], num_elements=2, **shape),
            raw.TensorListSplit(tensor=x[0], lengths=[1, 1], **shape),
        ]
        grown = raw.TensorListResize(input_handle=each[1], size=3)
        grown = raw.TensorListScatterIntoExistingList(input_handle=grown, tensor=x[:1], indices=[2])
        grown = raw.TensorListPushBack(input_handle=grown, tensor=x[1] * 3)
        grown, last = raw.TensorListPopBack(input_handle=grown, **shape, **kind)
        parts = [
            raw.TensorListConcat(input_handle=each[0], **kind)[0],
            raw.TensorListConcatV2(input_handle=each[2], leading_dims=[], **shape, **kind)[0],
            raw.TensorListGather(input_handle=grown, indices=[2, 0, 1], **shape, **kind),
            last,
        ]
        return tf.sin(tf.concat([tf.reshape(part, [-1]) for part in parts], 0))

    ours, stock = (
        tf.function(lambda x, t=tape: gradient(function, x, tape=t), autograph=False)(normal(2, 2))
        for tape in (mg.GradientTape, STOCK_TAPE)
    )
    assert_close(ours, stock)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_custom_gradient_may_return_slices_without_a_shape(run, dtype):
    @tf.custom_gradient
    def first_twice(x):
        return tf.gather(x, [0, 0]), lambda dy: tf.IndexedSlices(dy, tf.constant([0, 0]))

    found = run(lambda x: tf.convert_to_tensor(gradient(first_twice, x)), tf.ones([2, 1], dtype))
    assert_close(found, [[2], [0]])


def test_an_eager_tape_around_a_compiled_loop_says_what_to_do():
    layer, x = keras.layers.LSTM(2), tf.ones([1, 3, 2])
    layer(x)
    compiled = tf.function(lambda x: layer(x), jit_compile=True, autograph=False)
    with pytest.raises(tf.errors.OpError, match="Open the tape inside the compiled function"):
        gradient(compiled, x)


def test_a_second_entry_for_an_op_is_refused():
    before = registry._entries["Mul"]
    with pytest.raises(ValueError, match="a second for Mul"):
        registry.register("Unheard", "Mul")
    assert (registry._entries["Mul"], "Unheard" in registry._entries) == (before, False)


def test_stateful_loops_and_branches():
    weight = tf.Variable(3.0)

    def function(x, index):
        tf.Assert(x > 0, [x])
        x = tf.switch_case(index, [lambda: x, lambda: x * x, lambda: -x])
        x = tf.switch_case(index, [lambda: x, lambda: x * weight, lambda: -x])
        x = tf.cond(index > 0, lambda: x * weight, lambda: x)
        return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * weight), (0, x))[1]

    program = lambda x, index: gradient(lambda x, _: function(x, index), x, weight)
    found = tf.function(program, autograph=False)(tf.constant(2.0), tf.constant(1))
    assert_close(found, [2 * 2 * 3**4, 4 * 4 * 3**3])


def test_version_1_control_flow_is_refused():
    with tf.Graph().as_default(), pytest.raises(NotImplementedError, match="a Switch op"):
        gradient(lambda x: raw.Switch(data=x, pred=True)[1], tf.constant(1.0))
