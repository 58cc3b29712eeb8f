"""Each of Keras's ways to resume is exact, or says what it lost."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close
from tests.training.models import assert_same, attached, compiled, fit
from tests.training.resuming.runs import DATA, everything, tuned


class StopError(Exception):
    pass


def interrupted(model, folder):
    def stop(epoch, logs):
        if epoch == 1:
            raise StopError

    callbacks = keras.callbacks.BackupAndRestore(folder), keras.callbacks.LambdaCallback(stop)
    with pytest.raises(StopError):
        fit(model, DATA, epochs=2, callbacks=list(callbacks))


@pytest.mark.parametrize("options", [{}, {"policy": "float32", "quantized": "int8"}])
def test_backup_and_restore_is_exact_with_lora_and_dropout(tmp_path, options):
    model, other = tuned(**options), tuned(**options)
    interrupted(model, tmp_path / "backup")
    assert {each.name for each in (tmp_path / "backup").iterdir()} == {
        "latest.weights.h5",
        "training_metadata.json",
    }
    fit(other, DATA, epochs=2, callbacks=[keras.callbacks.BackupAndRestore(tmp_path / "backup")])
    fit(model, DATA)
    assert_same(everything(other), everything(model))


def test_a_backup_is_still_a_weights_file_with_the_adapters_merged(tmp_path):
    model = tuned("float32")
    interrupted(model, tmp_path)
    plain = tuned("float32", lora=False)
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        plain.load_weights(tmp_path / "latest.weights.h5")
    assert_close(plain(DATA[0][0]), model(DATA[0][0]), atol=1e-5)


def through_a_keras_file(model, make, folder):
    model.save(folder / "model.keras")
    return mg.attach(keras.saving.load_model(folder / "model.keras"))


def through_a_weights_file(model, make, folder):
    model.save_weights(folder / "model.weights.h5")
    (other := make()).load_weights(folder / "model.weights.h5")
    return other


def through_a_checkpoint(model, make, folder):
    checkpoint = lambda each: tf.train.Checkpoint(model=each, optimizer=each.optimizer)
    checkpoint(other := make()).read(checkpoint(model).write(folder / "run")).expect_partial()
    return other


FILES = pytest.mark.parametrize("route", [through_a_keras_file, through_a_weights_file])


@FILES
def test_merged_adapters_get_a_warning_on_saving_and_on_resuming(tmp_path, route):
    make = lambda: tuned(dropout=0)
    fit(model := make(), DATA)
    with pytest.warns(UserWarning, match="merge LoRA's adapters.*save_state"):
        other = route(model, make, tmp_path)
    with pytest.warns(UserWarning, match="Both factors of a LoRA layer are zero.*save_state"):
        fit(other, DATA)


@pytest.mark.parametrize("route", [*FILES.args[1], through_a_checkpoint])
def test_lost_seeds_get_a_warning(tmp_path, route):
    make = lambda: tuned(lora=False)
    fit(model := make(), DATA)
    other = route(model, make, tmp_path)
    with pytest.warns(UserWarning, match="Dropout .* start their draws over.*save_state"):
        fit(other, DATA)
    fit(other, DATA)


@FILES
def test_frozen_and_quantized_layers_resume_exactly(tmp_path, route):
    make = lambda: tuned(lora=False, quantized="int8", dropout=0)
    fit(model := make(), DATA)
    other = route(model, make, tmp_path)
    for each in (model, other):
        fit(each, DATA)
    assert_same(everything(other), everything(model))


@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
def test_a_layer_that_is_frozen_after_training_leaves_a_file_that_loads(tmp_path, policy):
    fit(model := attached(policy), DATA)
    model.get_layer("hidden").trainable = False
    with pytest.warns(UserWarning, match="optimizer's state wasn't loaded.*Freezing a layer"):
        other = through_a_keras_file(model, None, tmp_path)
    assert_same(other.get_weights(), model.get_weights())
    assert np.isfinite(fit(other, DATA)["loss"]).all()


def test_state_that_waits_for_the_optimizers_build_and_does_not_fit(tmp_path):
    fit(model := attached(), DATA)
    other = through_a_weights_file(model, attached, tmp_path)
    other.get_layer("hidden").trainable = False
    with pytest.warns(UserWarning, match="optimizer's state wasn't loaded"):
        fit(compiled(other, other.optimizer), DATA)


def test_a_tensorflow_checkpoint_is_exact_with_lora(tmp_path):
    make = lambda: tuned(dropout=0)
    fit(model := make(), DATA)
    other = through_a_checkpoint(model, make, tmp_path)
    for each in (model, other):
        fit(each, DATA)
    assert_same(everything(other), everything(model))


def test_a_state_tree_finds_the_slots_of_an_optimizer_with_another_name():
    model, other = tuned(dropout=0), tuned(dropout=0)
    fit(model, DATA)
    other.set_state_tree(model.get_state_tree("numpy_array"))
    assert_same(everything(other), everything(model))


def test_a_state_tree_with_other_names_gets_a_warning():
    with pytest.warns(UserWarning, match="such as classifier/hidden/kernel, weren't loaded"):
        attached().set_state_tree(tuned().get_state_tree("numpy_array"))


@pytest.mark.cells
@pytest.mark.parametrize("as_weights", [False, True], ids=["load_model", "load_weights"])
@pytest.mark.parametrize(
    "options",
    [
        {"lora": False},
        {"lora": False, "policy": "bfloat16"},
        {"lora": False, "policy": "mixed_float16", "quantized": "float8"},
        {"quantized": "int8"},
    ],
    ids=["mixed_bfloat16", "master weights", "float8", "LoRA on int8"],
)
def test_orbax_is_exact(tmp_path, options, as_weights):
    make = lambda: tuned(**options, dropout=0)
    callback = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    fit(model := make(), DATA, callbacks=[callback])
    if as_weights:
        (other := make()).load_weights(str(tmp_path))
    else:
        other = mg.attach(keras.saving.load_model(str(tmp_path)))
    for each in (model, other):
        fit(each, DATA)
    assert_same(
        sorted(map(np.ravel, everything(other)), key=list),
        sorted(map(np.ravel, everything(model)), key=list),
    )


def test_slots_that_a_route_has_dropped_get_a_warning():
    model = attached()
    model.optimizer.build(model.trainable_weights)
    model.optimizer.inner_optimizer.variables[0].assign(7)
    with pytest.warns(UserWarning, match="its slots are zero.*save_state"):
        fit(model, DATA)
