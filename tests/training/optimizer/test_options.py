"""Options that are misspelt, misplaced, or changed after training has begun."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close, mlp, normal
from tests.training.models import (
    LOSS,
    assert_same,
    attached,
    batches,
    classifier,
    fit,
    poisoned,
    skipping,
)

NAN = poisoned(batches(1)[0], np.nan)


def jacobian_with(**options):
    with mg.GradientTape() as tape:
        y = tf.ones(2)
    return tape.jacobian(y, y, **options)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        *((mg.GradientTape, name) for name in ("rescale", "check_numerics", "persistent")),
        (mg.GradientTape, "watch_accessed_variables"),
        (mg.install, "rescale"),
        (lambda **flag: mg.attach(mlp(1, 1), **flag), "check_numerics"),
        (lambda **flag: mg.grad(tf.sin, **flag), "has_aux"),
        (lambda **flag: mg.derivatives(tf.sin, tf.ones([1, 1]), **flag), "has_aux"),
        (jacobian_with, "experimental_use_pfor"),
        *(
            (lambda **flag: mg.LossScaleOptimizer(keras.optimizers.SGD(), **flag), name)
            for name in ("dynamic", "master_weights")
        ),
    ],
)
def test_a_flag_that_is_given_as_text_is_refused(make, name):
    with pytest.raises(ValueError, match=f"`{name}` must be True or False. Received: .*'false'"):
        make(**{name: "false"})


@pytest.mark.parametrize("convert", [np.array, tf.constant])
def test_positions_may_be_arrays(convert):
    cube, x = lambda x: tf.reduce_sum(x**3, 1), tf.constant([[1.0, 2.0]])
    assert_close(mg.derivatives(cube, x, "laplacian", features=convert([1])), [12])
    assert_close(
        mg.partials(cube, x, convert([[0, 0], [1, 1]])), (tf.constant([6]), tf.constant([12]))
    )
    assert_close(mg.grad(tf.multiply, convert([1]))(2.0, 3.0), (2,))
    layer = mg.layers.Derivative(mlp(2, 1), features=convert([1]))
    assert layer.get_config()["features"] == (1,)
    assert layer(normal(3, 2)).shape == (3, 1, 1)


@pytest.mark.parametrize("option", [{"master_weights": False}, {"spike_factor": 10}])
def test_an_option_of_the_optimizer_is_sent_there(option):
    with pytest.raises(TypeError, match=r"the optimizer's option.*LossScaleOptimizer\(optimizer, "):
        mg.attach(mlp(1, 1), **option)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_only_a_float16_model_is_advised_to_stabilize(policy):
    model = attached(policy, mg.LossScaleOptimizer(keras.optimizers.SGD(), max_consecutive_skips=2))
    with skipping() as warned, pytest.raises(FloatingPointError) as raised:
        fit(model, [NAN] * 3)
    for message in map(str, (warned[0].message, raised.value)):
        assert "learning rate" in message
        assert ("stabilize" in message) == (policy == "mixed_float16")


class SetsItsOptimizer(keras.Sequential):
    def compile(self, optimizer, again):
        super().compile(optimizer if again else "rmsprop", keras.losses.get(LOSS))
        self.optimizer = optimizer


@pytest.mark.parametrize(("first", "again"), [(True, False), (False, False), (False, True)])
def test_a_compile_that_sets_its_own_optimizer_is_guarded(first, again):
    keras.config.set_dtype_policy("mixed_float16")
    model = SetsItsOptimizer([keras.Input((64,)), keras.layers.Dense(10)])
    (mg.attach(model) if first else model).compile(keras.optimizers.Adam(), again)
    fit(model if first else mg.attach(model), batches(1))
    before = model.get_weights()
    with skipping():
        assert fit(model, [NAN])["skipped_steps"] == [1]
    assert_same(model.get_weights(), before)


@pytest.mark.quick
def test_an_optimizer_that_is_assigned_after_compile_is_guarded():
    model = attached()
    model.optimizer = keras.optimizers.SGD()
    with skipping():
        assert fit(model, [NAN])["skipped_steps"] == [1]


@pytest.mark.quick
def test_spike_factor_takes_effect_after_a_first_fit():
    model = mg.attach(classifier("mixed_bfloat16", batch_norm=False))
    model.compile("sgd", "mse")
    data = [(x, np.eye(10, dtype="float32")[y]) for x, y in batches(12)]
    fit(model, data[:1])
    model.optimizer.spike_factor = 10
    with skipping("spike"):
        assert fit(model, [*data, (data[0][0], data[0][1] * 1e4)])["skipped_steps"] == [1]


def test_a_callback_changes_an_option_in_the_middle_of_an_epoch():
    model = attached(optimizer=mg.LossScaleOptimizer(keras.optimizers.SGD(), 4))
    hurry = lambda batch, logs: batch == 1 and setattr(model.optimizer, "dynamic_growth_steps", 1)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=hurry)
    assert fit(model, batches(4), callbacks=[callback])["loss_scale"] == [16]


def test_a_change_that_a_custom_loops_trace_misses_gets_a_warning():
    optimizer, w = (
        mg.LossScaleOptimizer(keras.optimizers.SGD(), 1, dynamic=False),
        keras.Variable(1.0),
    )
    optimizer.spike_factor = 5
    step = tf.function(lambda: optimizer.apply([tf.ones([])], [w]), autograph=False)
    step()
    with pytest.warns(UserWarning, match="that trace keeps the old value"):
        optimizer.spike_factor = 10


@pytest.mark.parametrize(
    ("name", "value"),
    {
        **{"hysteresis": -3, "dynamic_growth_steps": 0.5, "max_consecutive_skips": 0},
        **{"min_scale": 1e9, "max_scale": 0.5, "initial_scale": -1},
        **{"spike_factor": 1, "dynamic": "false"},
    }.items(),
)
def test_an_option_that_is_set_later_is_refused_as_in_the_constructor(name, value):
    with pytest.raises(ValueError, match="must be") as at_first:
        mg.LossScaleOptimizer(keras.optimizers.SGD(), **{name: value})
    before = getattr(optimizer := mg.LossScaleOptimizer(keras.optimizers.SGD()), name)
    with pytest.raises(ValueError, match="must be") as later:
        setattr(optimizer, name, value)
    assert (str(later.value), getattr(optimizer, name)) == (str(at_first.value), before)
