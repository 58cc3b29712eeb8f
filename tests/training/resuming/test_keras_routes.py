"""Files that lack a part of the run, and state trees with other names."""

import keras
import pytest

import mixedgrad as mg
from tests.training.models import attached, compiled, fit
from tests.training.resuming.runs import DATA, tuned


def test_a_stock_file_says_what_it_lacks(tmp_path):
    layers = keras.layers.Dense(10, lora_rank=2), keras.layers.Dropout(0.5)
    model = compiled(keras.Sequential([keras.Input((64,)), *layers]), run_eagerly=True)
    fit(model, DATA)
    model.save(tmp_path / "stock.keras")
    loaded = mg.attach(keras.saving.load_model(tmp_path / "stock.keras"))
    with pytest.warns(UserWarning, match="adapters were merged.*Dropout .* start their draws over"):
        fit(loaded, DATA)
    assert loaded.layers[0].lora_kernel_b.numpy().any()


def test_steps_whose_gradients_were_all_zero_get_no_warning(tmp_path):
    zeros = [(0 * x, 0 * x[:, :1]) for x, _ in DATA]
    model = mg.attach(keras.Sequential([keras.Input((64,)), keras.layers.Dense(1)]))
    model.compile("adam", "mse", run_eagerly=True)
    fit(model, zeros)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    fit(loaded, zeros)  # Warnings are errors here.
    assert loaded.optimizer.iterations.numpy() == 4


def test_state_that_waits_for_the_optimizers_build_and_does_not_fit(tmp_path):
    fit(model := compiled(attached(), run_eagerly=True), DATA)
    model.save_weights(tmp_path / "model.weights.h5")
    (other := attached()).load_weights(tmp_path / "model.weights.h5")
    other.get_layer("hidden").trainable = False
    with pytest.warns(UserWarning, match="optimizer's state wasn't loaded"):
        fit(compiled(other, other.optimizer, run_eagerly=True), DATA)


def test_a_state_tree_with_other_names_gets_a_warning():
    with pytest.warns(UserWarning, match="such as classifier/hidden/kernel, weren't loaded"):
        attached().set_state_tree(tuned().get_state_tree("numpy_array"))
