import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close, normal, values
from tests.training.models import (
    assert_same,
    batches,
    classifier,
    compiled,
    fit,
    poisoned,
    skipping,
)

optimizers = keras.optimizers
BUILT_IN = sorted(
    name
    for name, cls in vars(optimizers).items()
    if isinstance(cls, type)
    and issubclass(cls, optimizers.Optimizer)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
)


def sgd(rate=1.0, **options):
    return mg.LossScaleOptimizer(optimizers.SGD(rate), **options)


def step(optimizer, variable, slope):
    with mg.GradientTape() as tape:
        loss = optimizer.scale_loss(tf.reduce_sum(tf.cast(variable, "float32") * slope))
    optimizer.apply(tape.gradient(loss, [variable]), [variable])


def scales(optimizer, slopes):
    w, seen = keras.Variable(0.0), []
    for slope in slopes:
        step(optimizer, w, slope)
        seen.append(float(optimizer.dynamic_scale.numpy()))
    return seen


def test_200_nan_batches_leave_the_weights_and_training_resumes(run):
    optimizer, w = sgd(), keras.Variable(1.0)
    optimizer.build([w])

    def many(slope, count):
        tf.while_loop(lambda i: i < count, lambda i: (step(optimizer, w, slope), [i + 1])[1], [0])

    run(many, tf.constant(np.nan), 200)
    assert values([w, optimizer.dynamic_scale, optimizer.skipped_steps, optimizer.iterations]) == [
        1,
        1,
        200,
        0,
    ]
    run(many, tf.constant(0.25), 1)
    assert values([w, optimizer.consecutive_skips]) == [0.75, 0]


def test_the_scale_stops_at_its_ceiling():
    assert scales(sgd(dynamic_growth_steps=1), [0.0] * 130)[-1] == 2**24


def test_hysteresis_delays_halving_until_enough_skips_since_the_last_growth():
    optimizer, bad = sgd(initial_scale=8, dynamic_growth_steps=2, hysteresis=2), np.inf
    assert scales(optimizer, [bad, 1, bad, bad, 1, 1, bad, bad]) == [8, 8, 4, 2, 2, 4, 4, 2]


def test_a_fixed_scale_still_skips():
    optimizer = sgd(initial_scale=8, dynamic_growth_steps=1, dynamic=False)
    assert scales(optimizer, [np.nan, 1, 1]) == [8, 8, 8]
    assert values([optimizer.skipped_steps, optimizer.iterations]) == [1, 2]


@pytest.mark.parametrize(("scale", "scaled_gradient"), [(2**-10, 1e36), (1, 1e25)])
def test_a_gradient_that_overflows_when_unscaled_or_squared_is_skipped(scale, scaled_gradient):
    optimizer, w = mg.LossScaleOptimizer(optimizers.Adam(), scale), keras.Variable(1.0)
    optimizer.scale_loss(1.0)
    optimizer.apply([tf.constant(scaled_gradient)], [w])
    assert values([w, optimizer.skipped_steps]) == [1, 1]


def test_a_half_loss_is_scaled_in_float32_before_building():
    scaled = sgd().scale_loss(tf.constant(4, "float16"))
    assert (scaled.dtype, float(scaled)) == (tf.float32, 131072)


def test_forgetting_scale_loss_gets_one_warning(recwarn):
    optimizer, w = sgd(), keras.Variable(1.0)
    for _ in range(2):
        optimizer.apply([tf.constant(1.0)], [w])
    assert ["scale_loss" in str(each.message) for each in recwarn] == [True]


def test_a_keras_2_loop_unscales_once(run):
    optimizer, w = sgd(0.5), tf.Variable(1.0)
    optimizer.build([w])

    def old_step():
        with mg.GradientTape() as tape:
            loss = optimizer.get_scaled_loss(w * w)
        gradients = optimizer.get_unscaled_gradients(tape.gradient(loss, [w]))
        optimizer.apply_gradients(zip(gradients, [w], strict=True))
        return gradients[0]

    assert_close([run(old_step), w], [2, 0])


OPTIONS = {
    "plain": {},
    "clipnorm, decay and EMA": {
        "clipnorm": 0.1,
        "weight_decay": 0.1,
        "use_ema": True,
        "ema_overwrite_frequency": 2,
    },
    "global clipnorm and accumulation": {"global_clipnorm": 0.1, "gradient_accumulation_steps": 2},
    "clipvalue and a schedule": {
        "clipvalue": 0.01,
        "learning_rate": optimizers.schedules.ExponentialDecay(0.1, 1, 0.5),
    },
}


@pytest.mark.each_once
@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_optimizer_is_unchanged_by_wrapping(name, options):
    def train(wrap):
        optimizer = wrap(getattr(optimizers, name)(**options))
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        shapes = {"kernel": (3, 2), "bias": (2,), "embedding": (4, 3)}
        kernel, bias, table = weights = [
            keras.Variable(normal(*shape), name=key) for key, shape in shapes.items()
        ]
        for index in range(5):
            with mg.GradientTape() as tape:
                # A sparse gradient. Keras clips a repeated row wrongly, so that has its own test.
                clips = {"clipnorm", "clipvalue"} & options.keys()
                rows = tf.gather(table.value, [index % 4, (index + 1) % 4 if clips else 1])
                loss = optimizer.scale_loss(tf.reduce_sum(tf.sin(rows @ kernel + bias)))
            optimizer.apply(tape.gradient(loss, weights), weights)
        optimizer.finalize_variable_values(weights)
        return values([*weights, *getattr(optimizer, "inner_optimizer", optimizer).variables])

    assert_same(train(mg.LossScaleOptimizer), train(lambda optimizer: optimizer))


def test_callbacks_frozen_layers_and_lora_work_through_the_wrapper():
    def train(wrap):
        model = classifier()
        model.get_layer("hidden").enable_lora(2)
        model.get_layer("norm").trainable = False
        compiled(mg.attach(model), wrap(optimizers.AdamW(0.01, use_ema=True)))
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
            keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
        ]
        fit(model, batches(3), epochs=2, callbacks=callbacks)
        return model.get_weights()

    assert_close(train(mg.LossScaleOptimizer), train(lambda optimizer: optimizer))


def test_options_are_read_and_set_through_the_wrapper():
    optimizer = mg.LossScaleOptimizer(optimizers.Adam(use_ema=True))
    optimizer.clipnorm = 2.0
    assert (optimizer.use_ema, optimizer.inner_optimizer.clipnorm) == (True, 2.0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_master_weights_keep_small_updates_and_follow_outside_changes(dtype):
    optimizer, w = sgd(2**-13, initial_scale=4), keras.Variable([1, 1], dtype=dtype)
    for _ in range(128):
        step(optimizer, w, 1.0)
    assert_close(w, [1 - 2**-6] * 2)
    w.assign([3, 3])
    step(optimizer, w, 1.0)
    assert_close(w, [3, 3])


def test_masters_keep_weight_decay_exclusions_and_constraints():
    decayed, spared, bounded = weights = [keras.Variable([1], dtype="float16") for _ in range(3)]
    bounded.constraint = keras.constraints.MaxNorm(0.25)
    optimizer = mg.LossScaleOptimizer(optimizers.SGD(1.0, weight_decay=0.5), 1, dynamic=False)
    optimizer.exclude_from_weight_decay([spared])
    optimizer.apply([tf.zeros(1, "float16")] * 3, weights)
    assert_close(tf.concat([decayed, spared, bounded], 0), [0.5, 1, 0.25], atol=1e-3)


def test_the_config_round_trips():
    optimizer = sgd(
        initial_scale=4, dynamic=False, hysteresis=3, max_consecutive_skips=None, name="n"
    )
    config = keras.saving.serialize_keras_object(optimizer)
    assert config["registered_name"] == "mixedgrad>LossScaleOptimizer"
    assert keras.saving.deserialize_keras_object(config).get_config() == optimizer.get_config()


@pytest.mark.parametrize(
    "option",
    [
        {"initial_scale": 0},
        {"initial_scale": np.nan},
        {"min_scale": 2.0**30},
        {"hysteresis": 0},
        {"dynamic_growth_steps": 1.5},
        {"max_consecutive_skips": 0},
        {"inner_optimizer": "adam"},
    ],
)
def test_wrong_arguments_are_refused(option):
    with pytest.raises(ValueError, match=f"Received: {next(iter(option))}="):
        mg.LossScaleOptimizer(**({"inner_optimizer": optimizers.SGD()} | option))


def test_unscaling_only_to_look_does_not_turn_off_the_unscaling_in_apply():
    optimizer, w = sgd(0.5), tf.Variable(1.0)
    with mg.GradientTape() as tape:
        loss = optimizer.scale_loss(w * w)
    scaled = tape.gradient(loss, [w])
    assert_close(optimizer.get_unscaled_gradients(scaled), [2])
    optimizer.apply(scaled, [w])
    assert_close(w, 0)


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="Not in this Keras")
def test_a_multi_optimizer_is_unchanged_by_wrapping_and_skips_whole():
    def train(wrap, pairs):
        by_path = optimizers.OptimizerMap(optimizers.SGD(0.1, 0.9), {".*kernel": optimizers.Adam()})
        optimizer = wrap(optimizers.MultiOptimizer(by_path))
        # Eager, because the graph optimizer orders the sums of a scaled loss differently.
        model = compiled(mg.attach(classifier()), optimizer, run_eagerly=True)
        fit(model, pairs)
        return model.get_weights()

    clean = batches(3)
    with skipping():
        ours = train(mg.LossScaleOptimizer, [poisoned(clean[0], np.nan), *clean])
    assert_same(ours, train(lambda optimizer: optimizer, clean))


def test_a_global_norm_that_overflows_is_skipped(run):
    optimizer = mg.LossScaleOptimizer(optimizers.SGD(global_clipnorm=1), 1, dynamic=False)
    weights = [keras.Variable([1.0, 1.0]) for _ in range(20)]
    optimizer.build(weights)
    run(lambda g: optimizer.apply([g] * 20, weights), tf.constant([5e18, 5e18]))
    assert_close(np.stack(values(weights)), np.ones([20, 2]))
    assert optimizer.skipped_steps.numpy() == 1


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_a_row_that_is_gathered_several_times_is_clipped_as_a_whole(run, option):
    optimizer = mg.LossScaleOptimizer(optimizers.SGD(1.0, **{option: 1.0}))
    table = keras.Variable(np.zeros([3, 1], "float32"))
    optimizer.build([table])

    def update(rows):
        with mg.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(tf.gather(table.value, rows)))
        optimizer.apply(tape.gradient(loss, [table]), [table])

    run(update, tf.constant([1, 1, 1, 1]))
    assert_close(table, [[0], [-1], [0]])
