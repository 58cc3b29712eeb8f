"""A function's derivative is refused if a path to it leads through a variable."""

import keras
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close, normal

pytestmark = pytest.mark.quick

WRITES = {
    "assign_sub": lambda v, rate: v.assign_sub(2 * rate),
    "Keras's assign": lambda v, rate: v.assign(v - 2 * rate),
    "in a function": lambda v, rate: tf.function(lambda r: [v.assign_sub(2 * r), None][1])(rate),
    "in a branch": lambda v, rate: tf.cond(rate > 0, lambda: v.assign_sub(2 * rate), lambda: v + 0),
}
TRANSFORMS = {
    "grad": lambda f, x: mg.grad(f)(x),
    "jvp": lambda f, x: mg.jvp(f, (x,), (x,)),
    "hessian": lambda f, x: mg.hessian(f)(x),
    "derivatives": lambda f, x: mg.derivatives(lambda x: f(x[0, 0]) * x, x[None, None]),
}


@pytest.mark.parametrize(("write", "transform"), zip(WRITES, TRANSFORMS, strict=True))
def test_a_path_through_a_variable_is_refused(run, write, transform):
    v = (keras.Variable if "Keras" in write else tf.Variable)(1.0)

    def after_a_step(rate):
        WRITES[write](v, rate)
        return v * v + rate

    with pytest.raises(ValueError, match=r"through a variable.*Assign\w*VariableOp"):
        run(lambda rate: TRANSFORMS[transform](after_a_step, rate), tf.constant(0.25))


def test_a_write_that_no_path_leads_through_is_allowed(run):
    before, constant, logged = (tf.Variable(3.0) for _ in range(3))

    def f(x):
        y = before * x
        before.assign(x)
        constant.assign(tf.stop_gradient(x))
        logged.assign_add(x)
        return y + constant * x, logged + 0

    assert_close(run(mg.grad(f, has_aux=True), tf.constant(2.0)), (5, 5))


def test_batch_norms_statistics_are_constants(run):
    norm, x = keras.layers.BatchNormalization(momentum=0, epsilon=0), normal(8, 1)
    norm.build(x.shape)
    both = lambda x: tf.reduce_sum([norm(x, training=True), norm(x)][1])
    assert_close(run(mg.grad(both), x), tf.ones_like(x) / tf.math.reduce_std(x))
