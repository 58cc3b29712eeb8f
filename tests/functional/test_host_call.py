import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close, digits

pytestmark = [pytest.mark.core, pytest.mark.quick]


def test_tensorflow_code_differentiates_to_the_fourth_order(run_without_xla):
    function, derivatives = lambda x: mg.host_call(lambda x: 2 * x * x * x, x, result_spec=x), []
    for _ in range(4):
        function = mg.grad(function)
        derivatives.append(run_without_xla(function, tf.constant(5.0)))
    assert_close(derivatives, [150, 60, 12, 0])


def test_dictionaries_go_in_and_out(run_without_xla):
    spec = {"product": tf.TensorSpec([]), "count": tf.TensorSpec([], "int32")}

    def f(tree):
        out = mg.host_call(
            lambda t: {"product": t["a"] * t["b"], "count": t["n"] + 1}, tree, result_spec=spec
        )
        return out["product"], out["count"]

    tree = {"a": tf.constant(2.0), "b": tf.constant(3.0), "n": tf.constant(1)}
    assert_close(run_without_xla(mg.grad(f, has_aux=True), tree), ({"a": 3, "b": 2, "n": None}, 2))


def host_erf(x):
    vjp = lambda cotangent, x: cotangent * 2 / np.sqrt(np.pi) * np.exp(-(x**2))
    return mg.host_call(scipy.special.erf, x, result_spec=x, vjp=vjp)


@pytest.mark.parametrize("attach", [mg.attach, lambda model: model], ids=["attached", "stock"])
def test_a_scipy_function_trains_inside_fit(attach):
    def trained(activation):
        keras.utils.set_random_seed(0)
        erf = keras.layers.Lambda(activation, output_shape=(8,))
        model = keras.Sequential(
            [keras.Input((64,)), keras.layers.Dense(8), erf, keras.layers.Dense(1)]
        )
        attach(model).compile("sgd", "mse", jit_compile=False)
        model.fit(*digits(70), verbose=0, shuffle=False)
        return model.get_weights()

    assert_close(trained(host_erf), trained(tf.math.erf), rtol=1e-4)


def test_what_cannot_be_differentiated_raises_instead_of_giving_zero(run_without_xla):
    w, x, errors = tf.Variable(2.0), tf.constant(1.0), (ValueError, tf.errors.InvalidArgumentError)
    with pytest.raises(errors, match="pass `vjp`"):
        run_without_xla(mg.grad(lambda x: mg.host_call(np.sin, x, result_spec=x)), x)
    with pytest.raises(errors, match="Pass them as arguments"):
        run_without_xla(mg.grad(lambda x: mg.host_call(lambda x: w * x, x, result_spec=x)), x)
    with pytest.raises(LookupError, match="only a first derivative"):
        run_without_xla(mg.grad(mg.grad(host_erf)), x)
    with pytest.raises(errors, match="result_spec"):
        run_without_xla(lambda x: mg.host_call(tf.sin, x, result_spec=tf.ones(2)), x)


def test_xla_is_refused_with_the_remedy():
    with pytest.raises(RuntimeError, match="jit_compile=False"):
        tf.function(host_erf, jit_compile=True)(tf.constant(1.0))
