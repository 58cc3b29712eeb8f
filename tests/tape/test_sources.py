import keras
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close

pytestmark = [pytest.mark.core, pytest.mark.quick]


class Wrapper:
    def __init__(self, variable):
        self.held, self.dtype = variable, variable.dtype.name


class WithValue(Wrapper):
    value = property(lambda self: self.held)


class WithHandle(Wrapper):
    handle = property(lambda self: self.held.handle)


class WithConversion(Wrapper):
    def __tf_tensor__(self, dtype=None, name=None):
        return tf.convert_to_tensor(self.held)


class WithFreshCast(Wrapper):
    value = property(lambda self: tf.cast(self.held, "float64"))


class Registered(Wrapper):
    pass


mg.register_source(Registered, lambda wrapper: wrapper.held)


@pytest.mark.parametrize("kind", [WithValue, WithHandle, WithConversion, WithFreshCast, Registered])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_wrappers_with_string_dtypes_are_sources(run_without_xla, kind, dtype):
    used, unused = (kind(tf.Variable([1, 2], dtype=dtype, trainable=False)) for _ in range(2))

    def program():
        with mg.GradientTape(persistent=True) as tape:
            tape.watch([used, unused])
            y = used.held * used.held + used.held
        sources = [used, unused]
        return [
            *tape.gradient(y, sources, unconnected_gradients="zero"),
            *tape.jacobian(y, sources, unconnected_gradients="zero"),
        ]

    results = run_without_xla(program)
    assert {result.dtype.name for result in results} == {dtype}
    assert_close(
        results, [tf.constant(x) for x in ([3, 5], [0, 0], [[3, 0], [0, 5]], [[0, 0]] * 2)]
    )


def test_a_wrapper_that_computes_its_value_is_refused():
    class Doubled(Wrapper):
        value = property(lambda self: self.held * 2)

    with pytest.raises(TypeError, match="register_source"):
        mg.GradientTape().watch(Doubled(tf.Variable(1.0)))


def test_keras_variables_can_be_watched_and_unconnected_ones_get_zeros(run):
    used, unused = keras.Variable([3.0], trainable=False), keras.Variable([1, 2], dtype="float16")

    def program():
        with mg.GradientTape() as tape:
            tape.watch(used)
            y = used * used
        return tape.gradient(y, [used, unused], unconnected_gradients="zero")

    results = run(program)
    assert_close(results, [tf.constant([6]), tf.zeros(2)])
    assert results[1].dtype == tf.float16


def test_a_weight_can_be_a_source_inside_a_mixed_precision_layer(run):
    class Introspective(keras.Layer):
        def build(self, shape):
            self.w = self.add_weight(shape=(), initializer="ones")

        def call(self, x):
            with mg.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(self.w)
                y = x * self.w
            return tape.gradient(y, self.w)

    layer = Introspective(dtype="mixed_float16")
    layer.build(())
    result = run(layer, tf.ones(5000))
    assert (result.dtype, float(result)) == (tf.float32, 5000)
