import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from mixedgrad._jacobians import cache
from mixedgrad._vectorize import row_program
from tests.support import STOCK_TAPE, array, assert_close, gradient, mlp, normal

WAYS = {
    "auto": {},
    "reverse": {"mode": "reverse"},
    "forward": {"mode": "forward"},
    "loop": {"experimental_use_pfor": False},
    "one at a time": {"parallel_iterations": 1},
    "uneven chunks": {"parallel_iterations": 2, "mode": "reverse"},
    "forward chunks": {"parallel_iterations": 2, "mode": "forward"},
    "no memory": {"max_bytes": 1},
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
both_methods = pytest.mark.parametrize("method", ["jacobian", "batch_jacobian"])


def jacobian(function, x, method="jacobian", tape=mg.GradientTape, **options):
    with tape(persistent=tape is STOCK_TAPE) as recording:
        recording.watch(x)
        y = function(x)
    return getattr(recording, method)(y, x, **options)


def stock(function, x, method="jacobian"):
    return jacobian(function, x, method, STOCK_TAPE, experimental_use_pfor=False)


@pytest.mark.core
@pytest.mark.quick
@every_way
@both_methods
def test_every_way_matches_the_stock_loop(run, method, way):
    model, x = mlp(3, 4, 5), normal(3, 3)
    assert_close(run(lambda x: jacobian(model, x, method, **way), x), stock(model, x, method))


@pytest.mark.each_once
@both_methods
@pytest.mark.parametrize("pfor", [True, False])
@pytest.mark.parametrize(
    "dtypes",
    [
        "float32 float64",
        "float64 float32",
        "float16 float32",
        "bfloat16 float64",
        "float32 float16",
        "float32 complex64",
        "complex128 float32",
        "complex64 complex128",
    ],
)
def test_results_have_the_sources_dtype(run_without_xla, method, pfor, dtypes):
    source, target = map(tf.as_dtype, dtypes.split())

    def function(x):
        x = tf.math.real(x) if source.is_complex and not target.is_complex else x
        return tf.cast(x, target) ** 2

    x = tf.cast([[1.0, 2.0]], source)
    result = run_without_xla(lambda x: jacobian(function, x, method, experimental_use_pfor=pfor), x)
    assert result.dtype == source
    assert_close(tf.reshape(result, [2, 2]), [[2, 0], [0, 4]])


@every_way
def test_nested_sources_of_mixed_dtypes(run_without_xla, way):
    sources = {
        "a": tf.constant([1, 2], "float16"),
        "b": [tf.Variable(3, dtype="float64"), tf.constant(1)],
        "c": keras.Variable([1.0]),
    }

    def program():
        with mg.GradientTape() as tape:
            tape.watch(sources)
            y = tf.cast(sources["a"], "float32") * tf.cast(sources["b"][0], "float32")
        return tape.jacobian(y, sources, **way)

    result = run_without_xla(program)
    assert (result["a"].dtype, result["b"][0].dtype) == (tf.float16, tf.float64)
    assert_close(result, {"a": 3 * tf.eye(2), "b": [tf.constant([1, 2]), None], "c": None})


@pytest.mark.parametrize("unconnected", ["none", "zero"])
@pytest.mark.parametrize("pfor", [True, False])
def test_an_unconnected_batch_jacobian_is_zeros_in_the_sources_dtype(run, unconnected, pfor):
    options = {"unconnected_gradients": unconnected, "experimental_use_pfor": pfor}
    result = run(
        lambda x: jacobian(lambda _: tf.ones([2, 4], "float64"), x, "batch_jacobian", **options),
        tf.ones([2, 3], "float16"),
    )
    assert result.dtype == tf.float16
    assert_close(result, np.zeros([2, 4, 3]))


@every_way
@pytest.mark.parametrize("spec", [(0, 3), (None, 3)])
def test_an_empty_input(way, spec):
    def both(x):
        return [jacobian(tf.square, x, method, **way) for method in ("jacobian", "batch_jacobian")]

    compiled = tf.function(both, input_signature=[tf.TensorSpec(spec)], autograph=False)
    for function in (both, compiled):
        assert [j.shape for j in function(tf.ones([0, 3]))] == [(0, 3, 0, 3), (0, 3, 3)]


@pytest.mark.each_once
@every_way
@both_methods
@pytest.mark.parametrize("spec", [None, (None, None), (None, 3)])
def test_shapes_that_only_a_run_can_tell(method, way, spec):
    if spec is None and method == "batch_jacobian" and way.get("mode") == "forward":
        way = way | {"mode": "auto"}  # Without a rank, nothing shows that examples are independent.
    function = lambda x: tf.sin(x) * tf.reduce_sum(x, 1, keepdims=True)
    compiled = tf.function(
        lambda x: jacobian(function, x, method, **way),
        input_signature=[tf.TensorSpec(spec)],
        autograph=False,
    )
    x = normal(2, 3)
    assert_close(compiled(x), stock(function, x, method))


def test_a_rule_that_needs_eager_values_falls_back_and_says_so_once(recwarn):
    @tf.custom_gradient
    def square(x):
        return x * x, lambda dy: 2 * dy.numpy() * x.numpy()

    for _ in range(2):
        assert_close(jacobian(square, tf.constant([1.0, 2.0])), [[2, 0], [0, 4]])
    assert ["runs only eagerly" in str(w.message) for w in recwarn] == [True]


@pytest.mark.parametrize("pfor", [True, False])
@pytest.mark.filterwarnings("ignore:mixedgrad can't vectorize.*EagerPyFunc")
def test_through_py_function(run_without_xla, pfor):
    function = lambda x: tf.py_function(lambda x: x * x, [x], tf.float32)
    result = run_without_xla(
        lambda x: jacobian(function, x, experimental_use_pfor=pfor), tf.constant([1.0, 2.0])
    )
    assert_close(result, [[2, 0], [0, 4]])


def test_an_op_without_a_batching_rule_falls_back_and_is_named(run_without_xla):
    function = lambda x: tf.pad(x**2, [[1, 1]], "REFLECT")
    x = normal(3)
    with pytest.warns(UserWarning, match="slower loop.*MirrorPadGrad"):
        result = run_without_xla(lambda x: jacobian(function, x, mode="reverse"), x)
    assert_close(result, stock(function, x))


@pytest.mark.filterwarnings("ignore:mixedgrad can't vectorize")
@pytest.mark.parametrize("size", [1, 2])
def test_the_hessian_of_a_branch(run, size):
    function = lambda x: tf.cond(x[0] > 0, lambda: tf.reduce_sum(tf.square(x) * x), lambda: -x[0])
    assert_close(run(mg.hessian(function), tf.fill([size], 2.0)), 12 * np.eye(size))


@tf.custom_gradient
def clip_cotangent(x):
    return tf.identity(x), lambda dy: tf.clip_by_value(dy, -0.25, 0.25)


def random_program(seed):
    """A function of a (3, 4) batch, and whether forward mode is valid for each method."""
    random = np.random.default_rng(seed)
    w, kernel = normal(4, 4, seed=seed), normal(2, 2, 2, seed=seed)
    norm = keras.layers.BatchNormalization()
    norm.build((3, 4))
    apart = [
        tf.tanh, tf.nn.silu, tf.nn.softmax, tf.nn.gelu,
        lambda x: x @ w,
        lambda x: x * tf.reduce_mean(x, 1, keepdims=True),
        lambda x: tf.concat([x[:, 1:], x[..., :1] ** 2], 1),
        lambda x: tf.transpose(tf.matmul(w, x, transpose_b=True)),
        lambda x: tf.einsum("bi,bj,ij->bi", x, x, w) / 4,
        lambda x: tf.reshape(tf.nn.conv1d(tf.reshape(x, [3, 2, 2]), kernel, 1, "SAME"), [3, 4]),
        lambda x: tf.stack(tf.unstack(x, axis=1)[::-1], 1) + x,
    ]  # fmt: skip
    together = [
        lambda x: norm(x, training=True),
        lambda x: x + tf.reduce_sum(x**2, 0) / 4,
        lambda x: tf.reshape(tf.transpose(x), [3, 4]),
        lambda x: x[::-1] * x,
        lambda x: tf.matmul(x, x, transpose_b=True) @ x / 8,
        lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [2, 6])), [3, 4]),
    ]
    layers = [apart[index] for index in random.integers(len(apart), size=4)]
    kind = seed % 3
    if kind:
        layers.insert(2, together[seed // 3 % len(together)] if kind == 1 else clip_cotangent)

    def function(x):
        for layer in layers:
            x = layer(x)
        return tf.concat([x, tf.sin(x)], 1)  # More outputs than inputs, which favours forward mode.

    return function, {"jacobian": kind != 2, "batch_jacobian": kind == 0}


@pytest.mark.each_once
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(each, marks=pytest.mark.slow) for each in range(6, 18))]
)
@both_methods
def test_modes_and_chunks_agree_on_random_programs(run_without_xla, method, seed):
    (function, forward_is_valid), x = random_program(seed), normal(3, 4, seed=seed)
    expected = stock(function, x, method)
    for name in ("auto", "reverse", "uneven chunks", "forward"):
        compute = lambda x, way=WAYS[name]: jacobian(function, x, method, **way)
        if name == "forward" and not forward_is_valid[method]:
            with pytest.raises(ValueError, match="mode='forward' needs"):
                run_without_xla(compute, x)
        else:
            assert_close(run_without_xla(compute, x), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.each_once
@every_way
@pytest.mark.parametrize("outer", [mg.GradientTape, STOCK_TAPE], ids=["ours", "stock"])
def test_a_jacobian_can_be_differentiated_again(run, way, outer):
    model, x = mlp(3, 4, 5), normal(2, 3)
    kernel = model.weights[0].value
    expected = gradient(lambda _: stock(model, x, "batch_jacobian") ** 2, kernel, tape=STOCK_TAPE)
    ours = run(
        lambda x: gradient(
            lambda _: jacobian(model, x, "batch_jacobian", **way) ** 2, kernel, tape=outer
        ),
        x,
    )
    assert_close(ours, expected, rtol=1e-4)


@pytest.mark.each_once
@every_way
@pytest.mark.usefixtures("kernels")
def test_a_tiny_row_is_not_lost_beside_a_large_one_at_either_order(run_without_xla, way):
    half, full, x = mlp(3, 4, 2, dtype="mixed_float16"), mlp(3, 4, 2), normal(2, 3)
    full.set_weights(half.get_weights())

    def program(model, x):
        with mg.GradientTape() as outer:
            j = jacobian(
                lambda x: tf.cast(model(x), "float32") * [1e4, 1e-12], x, "batch_jacobian", **way
            )
            tiny = j[:, 1] ** 2
        return j[:, 1] * 1e12, outer.gradient(tiny, model.weights[0]) * 1e24

    assert_close(run_without_xla(lambda x: program(half, x), x), program(full, x), atol=3e-3)


def test_auto_picks_the_mode_with_fewer_rows(monkeypatch):
    traced = []
    trace = row_program.RowProgram.trace
    monkeypatch.setattr(
        row_program.RowProgram,
        "trace",
        lambda f, specs: traced.append(specs[0].shape[1]) or trace(f, specs),
    )
    for sizes in ((2, 9), (9, 3)):
        model = mlp(*sizes)
        tf.function(lambda x, m=model: jacobian(m, x, "batch_jacobian"), autograph=False)(
            normal(4, sizes[0])
        )
    assert traced == [2, 3]


class TestEagerCache:
    @pytest.fixture(autouse=True)
    def traces(self, monkeypatch):
        cache._traces.clear()
        made, trace = [], cache._trace
        monkeypatch.setattr(cache, "_trace", lambda *args: made.append(1) or trace(*args))
        return made

    @pytest.mark.core
    def test_new_weights_masks_constants_and_indices_reuse_the_trace(self, traces):
        model, called = mlp(3, 4, 3, activation="relu"), tf.function(tf.sin, autograph=False)
        for seed in range(3):
            model.set_weights([array(normal(*w.shape, seed=seed)) for w in model.weights])
            mask, x = normal(2, 3, seed=seed) > 0, normal(2, 3, seed=seed + 5)

            def function(x, mask=mask, seed=seed):
                return tf.gather(tf.where(mask, called(model(x)), x * float(seed)), [seed % 2, 1])

            assert_close(jacobian(function, x), stock(function, x))
        assert len(traces) == 1

    @pytest.mark.core
    def test_another_axis_or_attribute_gets_its_own_trace(self, traces):
        x = normal(3, 3)
        for axis, alpha in ((0, 0.1), (1, 0.1), (1, 0.2)):
            function = lambda x, a=axis, b=alpha: tf.reduce_sum(tf.nn.leaky_relu(x, b), a)
            assert_close(jacobian(function, x), stock(function, x))
        assert len(traces) == 3

    @pytest.mark.core
    def test_a_closure_is_never_reused(self):
        for factor in (2.0, 3.0):
            scaled = tf.custom_gradient(lambda x, k=factor: (x + 0, lambda dy: dy * k))
            assert_close(jacobian(scaled, normal(2)), factor * np.eye(2))

    @pytest.mark.core
    def test_it_is_bounded_and_holds_no_tensors(self, monkeypatch):
        monkeypatch.setattr(cache, "CAPACITY", 2)
        for size in (2, 3, 4):
            x = normal(size)
            jacobian(tf.sin, x)
        held = weakref.ref(x)
        del x
        gc.collect()
        assert (len(cache._traces), held()) == (2, None)


class TestBadInput:
    def test_mismatched_batch_sizes(self):
        with pytest.raises(ValueError, match=r"same first dimension.*\(3, 2\).*\(2, 3\)"):
            jacobian(tf.transpose, normal(2, 3), "batch_jacobian")
        compiled = tf.function(
            lambda x: jacobian(tf.transpose, x, "batch_jacobian"),
            input_signature=[tf.TensorSpec([None, None])],
            autograph=False,
        )
        with pytest.raises(tf.errors.InvalidArgumentError):
            compiled(normal(2, 3))

    @pytest.mark.parametrize(
        "option",
        [
            {"mode": "fast"},
            {"max_bytes": 0},
            {"parallel_iterations": 0},
            {"unconnected_gradients": "one"},
        ],
    )
    def test_wrong_options(self, option):
        with pytest.raises(ValueError, match=f"Received: {next(iter(option))}"):
            jacobian(tf.sin, normal(2), **option)

    def test_a_result_that_cannot_fit_is_refused_at_once(self):
        with pytest.raises(MemoryError, match=r"3,725\.3 GiB.*batch_jacobian"):
            jacobian(tf.sin, tf.ones(10**6))
