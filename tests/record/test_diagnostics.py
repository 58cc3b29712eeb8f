import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close, gradient, normal

pytestmark = [pytest.mark.core, pytest.mark.quick]

store = tf.Variable([0.0, 0.0])


def through_a_variable(x):
    store.assign(x * 2)
    return store * 3


CUTS = {
    "Cast: a cast to int32": lambda x: tf.cast(tf.cast(x, "int32"), "float32"),
    "ArgMax: argmax": lambda x: tf.one_hot(tf.argmax(x), 2) * 2,
    "StopGradient: stop_gradient": lambda x: tf.stop_gradient(x * 2) + tf.zeros_like(x),
    "AssignVariableOp: a variable's assign": through_a_variable,
    "Greater: its result is bool": lambda x: tf.where(x > 0, 1.0, 2.0),
    "Round: it is not differentiable": lambda x: tf.round(x) * 2,
    "ZerosLike: only the shape": lambda x: tf.raw_ops.ZerosLike(x=x) + 1,
}


def explained(run, program):
    """The explanation before `gradient` and after it, which must be `None`."""
    said = []

    def traced(x):
        tape, y, source = program(x)
        said.append(tape.explain(y, source))
        assert tape.gradient(y, source) is None
        said.append(tape.explain(y, source))

    run(traced, normal(2))
    return said


def watched(function):
    def program(x):
        with mg.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape, y, x

    return program


@pytest.mark.parametrize("cause", CUTS)
def test_explain_names_the_op_that_cuts_the_path(run_without_xla, cause):
    before, after = explained(run_without_xla, watched(CUTS[cause]))
    assert cause in before == after


def test_explain_names_a_source_that_is_not_watched_and_a_target_from_outside(run_without_xla):
    frozen = tf.Variable(1.0, trainable=False)

    def unwatched(x, source=None):
        with mg.GradientTape() as tape:
            y = x * frozen
        return tape, y, x if source is None else source

    def outside(x):
        tape, y, _ = watched(tf.sin)(x)
        return tape, y * 2, x

    assert all("not watched" in text for text in explained(run_without_xla, unwatched))
    assert "isn't trainable" in explained(run_without_xla, lambda x: unwatched(x, frozen))[1]
    assert all("outside the tape" in text for text in explained(run_without_xla, outside))


@pytest.mark.parametrize("finish", [tf.constant, tf.square], ids=["as the target", "earlier"])
def test_explain_says_what_it_cannot_know_where_the_path_left_tensorflow(finish):
    _, text = explained(lambda f, x: f(x), watched(lambda x: finish(tf.sin(x).numpy())))
    assert all(part in text for part in ("ends at Sin", ".numpy()", "can't tell"))


def test_explain_names_a_rule_that_returned_none(run_without_xla):
    blocked = tf.custom_gradient(lambda x: (x + 1, lambda dy: None))
    assert "returned None" in explained(run_without_xla, watched(blocked))[1]


def test_explain_says_when_all_is_well():
    tape, y, x = watched(lambda x: x * tf.stop_gradient(x))(normal(2))
    assert "is connected" in tape.explain(y, x)


class Applies(keras.Layer):
    def __init__(self, function):
        super().__init__(name="culprit")
        self.function, self.built = function, True

    def call(self, x):
        return self.function(x)


NANS = {
    r"forward pass of RealDiv.*divide_no_nan": lambda x: tf.where(x != 0, 1 / x, 0),
    r"backward pass of Sqrt.*epsilon": lambda x: tf.sqrt(0 * x),
    r"backward pass of Sqrt.*for a norm": lambda x: keras.ops.norm(x),
    r"forward pass of Cast.*65504": lambda x: tf.cast(x + 1e5, "float16"),
}


def checked(function):
    return lambda x: gradient(function, x, tape=lambda: mg.GradientTape(check_numerics=True))


@pytest.mark.parametrize("expected", NANS)
def test_check_numerics_names_the_op_its_layer_the_line_and_the_remedy(expected):
    program = checked(Applies(NANS[expected]))
    with pytest.raises(FloatingPointError, match=expected) as eager:
        program(tf.zeros(2))
    assert (
        f"in layer culprit, called at {__file__}:{NANS[expected].__code__.co_firstlineno}."
        in str(eager.value)
    )
    with pytest.raises(tf.errors.InvalidArgumentError) as compiled:
        tf.function(program)(tf.zeros(2))
    assert re.search(r"An inf or NaN.*\.", str(eager.value))[0] in compiled.value.message


def test_check_numerics_tells_bad_data_from_a_bad_op(run_without_xla):
    with pytest.raises(
        (FloatingPointError, tf.errors.InvalidArgumentError), match="check the data"
    ):
        run_without_xla(checked(tf.sqrt), tf.constant(np.nan))


def test_check_numerics_passes_finite_work_and_says_that_xla_cannot_be_checked(run_without_xla):
    def loop(x):
        return tf.while_loop(lambda y: y < 8, lambda y: [y * x], [x], maximum_iterations=5)[0]

    assert_close(run_without_xla(checked(loop), tf.constant(2.0)), 12)
    with pytest.warns(UserWarning, match="can't check under XLA"):
        tf.function(checked(tf.sqrt), jit_compile=True)(tf.constant(0.0))
