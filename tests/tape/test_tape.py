import gc
import importlib
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.ops import gradients_util, script_ops

import mixedgrad as mg
from mixedgrad._record import recorder
from mixedgrad._tape import self_check
from mixedgrad._tf import private
from tests.support import STOCK_TAPE, assert_close, gradient, normal

pytestmark = [pytest.mark.core, pytest.mark.quick]


def test_variables_are_watched_as_they_are_read(run):
    w, frozen = tf.Variable(3.0), tf.Variable(2.0, trainable=False)

    def program():
        with mg.GradientTape() as tape:
            y = tf.raw_ops.Mul(x=w, y=w) * frozen + tf.add_n([w, w])
        gradients = tape.gradient(y, [w, frozen])
        assert [id(v) for v in tape.watched_variables()] == [id(w)]
        return gradients

    assert_close(run(program), [14, None])


def test_only_watched_variables_count_without_automatic_watching(run):
    a, b = tf.Variable(3.0), tf.Variable(2.0)

    def program():
        with mg.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(a)
            y = a * b
        return tape.gradient(y, [a, b])

    assert_close(run(program), [2, None])


def test_watching_starts_where_it_is_asked_for(run):
    def program(x):
        with mg.GradientTape() as tape:
            before = x * x
            tape.watch(x)
            y = before + 5 * x
        return tape.gradient(y, x)

    assert_close(run(program, tf.constant(3.0)), 5)


def test_stop_recording_reset_and_reentry(run):
    def program(x):
        tape = mg.GradientTape(persistent=True)
        with tape:
            tape.watch(x)
            forgotten = x * 7
            tape.reset()
            tape.watch(x)
            with tape.stop_recording():
                unseen = x * x
            y = x * unseen
        outside = x * 11
        with tape:
            z = y * x + outside
        return [tape.gradient(target, x) for target in (forgotten, y, z, z)]

    assert_close(run(program, tf.constant(3.0)), [None, 9, 54, 54])


def test_sources_may_be_intermediates_or_targets_in_any_structure(run):
    def program(x):
        with mg.GradientTape() as tape:
            tape.watch({"x": x})
            y = x * x
            z = y * y
        return tape.gradient({"y": y, "z": z}, {"x": x, "rest": (y, z)}, {"y": 2.0, "z": None})

    assert_close(run(program, tf.constant(3.0)), {"x": 120, "rest": (20, 1)})


def test_integer_boolean_and_string_sources_get_none(run_without_xla):
    name = tf.Variable("a")

    def program(x, n, flag):
        with mg.GradientTape(persistent=True) as tape:
            tape.watch([x, n, name, flag])
            targets = (x * x, n)
        return [tape.gradient(targets, (x, n, name, flag), None, mode) for mode in ("none", "zero")]

    results = run_without_xla(program, tf.constant(3.0), tf.constant(2), tf.constant(True))
    assert_close(results, [(6, None, None, None)] * 2)


def test_embedding_gradients_stay_sparse(run_without_xla):
    table = tf.Variable(normal(5, 2))
    result = run_without_xla(
        lambda: gradient(lambda t: tf.gather(t, [0, 2]) + tf.gather(t, [2, 2]), table)
    )
    assert isinstance(result, tf.IndexedSlices)
    assert_close(result, [[1, 1], [0, 0], [3, 3], [0, 0], [0, 0]])


def test_a_sparse_gradient_can_be_differentiated(run):
    v = tf.Variable([1.0, 2.0, 3.0])

    def program():
        inner = lambda v: gradient(lambda v: tf.reduce_sum(tf.gather(v, [0, 2, 2]) ** 2), v)
        return tf.convert_to_tensor(gradient(inner, v))

    assert_close(run(program), [2, 0, 4])


def test_ragged_and_sparse_sources_keep_their_form(run_without_xla):
    ragged = tf.ragged.constant([[1.0, 2.0], [3.0]])
    assert run_without_xla(lambda r: gradient(lambda r: r * r, r), ragged).to_list() == [
        [2, 4],
        [6],
    ]
    sparse = tf.sparse.from_dense([[0.0, 2.0], [3.0, 0.0]])
    result = run_without_xla(lambda s: gradient(lambda s: tf.sparse.to_dense(s) ** 2, s), sparse)
    assert_close(tf.sparse.to_dense(result), [[0, 4], [6, 0]])


def test_complex_gradients_follow_the_stock_convention(run):
    def function(z, w):
        return tf.abs(tf.exp(z * w) / w + z @ tf.math.conj(z))

    z, w = (
        tf.complex(normal(2, 2), normal(2, 2, seed=1)),
        tf.constant([1 + 2j, 2 - 1j], "complex64"),
    )
    expected = gradient(function, z, w, tape=STOCK_TAPE)
    assert_close(run(lambda *xs: gradient(function, *xs), z, w), expected, rtol=1e-4)


TAPES = {"ours": mg.GradientTape, "stock": STOCK_TAPE}


@pytest.mark.parametrize(
    "order", ["ours ours ours ours", "stock ours", "ours stock", "ours stock ours"]
)
def test_any_order_by_nesting_either_kind_of_tape(run, order):
    function = lambda x: x**5
    for name in order.split():
        function = lambda x, f=function, name=name: gradient(f, x, tape=TAPES[name])
    expected = {2: 160, 3: 240, 4: 240}[len(order.split())]
    assert_close(run(function, tf.constant(2.0)), expected)


def test_a_persistent_tape_differentiates_its_own_gradient(run):
    def program(x):
        with mg.GradientTape(persistent=True) as tape:
            tape.watch(x)
            first = tape.gradient(x**3, x)
        return tape.gradient(first, x)

    assert_close(run(program, tf.constant(2.0)), 12)


def test_inside_and_outside_a_forward_accumulator(run):
    def inside(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            first = gradient(lambda x: x**3, x)
        return accumulator.jvp(first)

    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = x**3
        return accumulator.jvp(y)

    assert_close(run(inside, tf.constant(2.0)), 12)
    assert_close(run(lambda x: gradient(tangent, x), tf.constant(2.0)), 12)


def test_overlapping_threads_keep_their_own_tapes():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))
    x, results = tf.constant([1.0, 2.0]), {}

    def first():
        with mg.GradientTape() as tape:
            tape.watch(x)
            first_in.set()
            second_in.wait(30)
            y = x * 2
        results["first"] = tape.gradient(y, x)
        first_out.set()

    def second():
        first_in.wait(30)
        with mg.GradientTape() as tape:
            tape.watch(x)
            second_in.set()
            first_out.wait(30)
            y = tf.concat([x, np.float32([1])], 0) ** 2  # NumPy sends the op down the slow path.
        results["second"] = tape.gradient(y, x)

    threads = [threading.Thread(target=body) for body in (first, second)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, {"first": tf.constant([2, 2]), "second": tf.constant([2, 4])})


@pytest.mark.slow
def test_a_chain_of_20000_ops(run_without_xla):
    def chain(x):
        for _ in range(20_000):
            x = tf.raw_ops.Neg(x=x)
        return x * 3

    assert_close(run_without_xla(lambda x: gradient(chain, x), tf.constant(1.0)), 3)


def test_a_spent_tape_frees_its_activations_and_a_live_one_keeps_only_what_it_needs():
    x = normal(4)
    with mg.GradientTape() as tape:
        tape.watch(x)
        unneeded = x + 1
        needed = tf.exp(unneeded)
        y = tf.reduce_sum(needed)
    unneeded, needed = weakref.ref(unneeded), weakref.ref(needed)
    gc.disable()  # Freeing must not wait for the cycle collector.
    try:
        assert unneeded() is None
        assert needed() is not None
        tape.gradient(y, x)
        assert needed() is None
    finally:
        gc.enable()


def hook_points():
    return (
        pywrap_tfe.TFE_Py_FastPathExecute,
        execute.execute,
        execute.record_gradient,
        execute.must_record_gradient,
        record.record_operation,
        concrete_function.ConcreteFunction._call_flat,
        tf.GradientTape,
        list(context.context().op_callbacks),
    )


def test_tensorflow_is_as_it_was_after_an_exception():
    before = hook_points()

    def failing():
        with mg.GradientTape(), mg.GradientTape():
            assert hook_points() != before
            raise KeyError

    with pytest.raises(KeyError):
        failing()
    assert hook_points() == before


def test_the_stock_tape_is_never_run(run, monkeypatch):
    monkeypatch.setattr(pywrap_tfe, "TFE_Py_TapeSetNew", None)
    monkeypatch.setattr(gradients_util, "_PendingCount", None)

    def function(x):
        called = tf.function(lambda x: x * x, autograph=False)(x)
        return tf.while_loop(
            lambda i, y: i < 2, lambda i, y: (i + 1, y * x), (0, called), maximum_iterations=2
        )[1]

    assert_close(run(lambda x: gradient(function, x), tf.constant(2.0)), 32)


def test_autograph_functions_can_use_the_tape_in_their_loops_and_branches():
    @tf.function
    def program(x):
        total = 0.0
        for _ in tf.range(3):
            with mg.GradientTape() as tape:
                tape.watch(x)
                y = x * x if x > 0 else x
            total += tape.gradient(y, x)
        with mg.GradientTape(persistent=True) as outer:
            outer.watch(x)
            square = x * x
            if x > 0:
                total += outer.gradient(square * x, x)
        return total

    assert_close(program(tf.constant(2.0)), 24)


class TestBadInput:
    def recorded(self):
        x = normal(3)
        with mg.GradientTape() as tape:
            tape.watch(x)
            y = x * x
        return tape, y, x

    @pytest.mark.parametrize("source", [1.0, np.ones(3), None, "x", len])
    def test_a_source_that_is_no_tensor_is_refused_without_spending_the_tape(self, source):
        tape, y, x = self.recorded()
        with pytest.raises(TypeError, match="must be a tensor, a variable or a wrapper"):
            tape.gradient(y, [x, source])
        assert_close(tape.gradient(y, x), 2 * x)

    def test_a_spent_tape_says_so(self):
        tape, y, x = self.recorded()
        tape.gradient(y, x)
        for method in (tape.gradient, tape.jacobian, tape.batch_jacobian):
            with pytest.raises(RuntimeError, match="persistent=True"):
                method(y, x)

    @pytest.mark.parametrize(
        "given", [[tf.ones(3)] * 2, tf.ones(2), tf.ones([]), tf.ones(3, "float64")]
    )
    def test_mismatched_output_gradients(self, given):
        tape, y, x = self.recorded()
        with pytest.raises(ValueError, match=r"output_gradients.*Received"):
            tape.gradient(y, x, given)

    def test_an_op_with_no_gradient_is_named(self, run_without_xla):
        with pytest.raises(LookupError, match=r"Mfcc.*custom_gradient"):
            run_without_xla(
                lambda x: gradient(
                    lambda x: tf.raw_ops.Mfcc(spectrogram=x * x, sample_rate=16000), x
                ),
                normal(1, 1, 257),
            )

    def test_another_keras_backend(self, monkeypatch):
        monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
        with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
            mg.attach(keras.Sequential())

    def test_an_older_tensorflow(self, monkeypatch):
        monkeypatch.setattr(tf, "__version__", "2.18.1")
        with pytest.raises(ImportError, match=r"too old.*2\.18\.1.*Install TensorFlow 2\.19"):
            importlib.reload(importlib.import_module("mixedgrad._tf"))

    def test_a_missing_private_name(self, monkeypatch):
        before = hook_points()
        monkeypatch.delattr(script_ops, "_internal_py_func")
        with pytest.raises(ImportError, match=r"_internal_py_func.*Install"):
            private.private(script_ops.__name__, "_internal_py_func")
        with pytest.raises(RuntimeError, match=r"_internal_py_func.*Install"):
            mg.GradientTape().__enter__()
        assert hook_points() == before

    def test_a_newer_tensorflow_is_checked_on_first_use(self, monkeypatch):
        monkeypatch.setattr(tf, "__version__", "2.99.0")
        self_check._check.cache_clear()
        assert_close(gradient(tf.square, tf.constant(3.0)), 6)
        self_check._check.cache_clear()
        monkeypatch.setattr("mixedgrad._record.recorder.on_announcement", lambda *args: None)
        with pytest.raises(RuntimeError, match=r"recording gradients no longer works.*2\.99"):
            mg.GradientTape()

    def test_a_newer_keras_is_checked_on_first_use(self, monkeypatch):
        monkeypatch.setattr(keras, "__version__", "3.99.0")
        self_check._check.cache_clear()
        assert_close(gradient(tf.square, tf.constant(3.0)), 6)
        self_check._check.cache_clear()
        monkeypatch.setattr("mixedgrad._tf.keras_internals.running_layer", lambda: None)
        with pytest.raises(RuntimeError, match=r"no longer works.*Keras 3\.99"):
            mg.GradientTape()

    def test_a_missing_closure_variable_or_attribute(self):
        private.require_closure(tf.recompute_grad, "kwargs")
        with pytest.raises(ImportError, match=r"recompute_grad lacks.*renamed.*Install"):
            private.require_closure(tf.recompute_grad, "renamed")
        with pytest.raises(ImportError, match=r"Layer\._renamed.*Install"):
            private.require_attribute(keras.Layer, "_dtype_policy", "_renamed")


def test_a_patch_made_inside_a_tape_survives_it_and_ours_does_not(monkeypatch):
    original, heard = record.record_operation, []
    with mg.GradientTape():
        ours = record.record_operation
        record.record_operation = theirs = lambda *args: heard.append(1) or ours(*args)
    try:
        assert record.record_operation is theirs
        assert_close(gradient(tf.nn.silu, tf.zeros([])), 0.5)
        assert (record.record_operation, bool(heard)) == (theirs, True)
    finally:
        record.record_operation = ours  # As a patch that ends does.
    with mg.GradientTape():
        pass
    assert record.record_operation is original


@pytest.mark.parametrize("outer", ["eager", "graph"])
def test_a_py_function_opens_no_tape_in_inference_after_a_gradient(outer):
    recording, noise = [], np.random.default_rng(0)

    def noisy(x):
        recording.append(recorder.we_are_recording())
        return x * noise.uniform(1, 2)

    called = tf.function(lambda x: tf.py_function(noisy, [x], "float32"), autograph=False)
    program = lambda x: mg.value_and_grad(lambda x: tf.reshape(called(x), []))(x)
    program = program if outer == "eager" else tf.function(program, autograph=False)
    for _ in range(2):
        assert_close(*program(tf.constant(1.0)))
        called(tf.constant(1.0))
    assert recording == [True, False] * 2
