import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close, values
from tests.training import resuming
from tests.training.models import assert_same, attached, batches, classifier, compiled, fit, state

FIXTURES = pathlib.Path(__file__).parent / "saved"


def in_new_process(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    subprocess.run(command, check=True, timeout=400, cwd=pathlib.Path(__file__).parents[2])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_resuming_in_a_new_process_gives_the_weights_of_an_unbroken_run(tmp_path):
    for kind in resuming.KINDS:
        resuming.first_half(kind, tmp_path / kind)
    in_new_process(resuming.__name__, tmp_path)
    for kind in resuming.KINDS:
        unbroken = resuming.new_model(kind)
        fit(unbroken, resuming.DATA, epochs=4)
        for way in resuming.WAYS:
            resumed = np.load(tmp_path / kind / f"{way}.npz")
            assert_same(resumed.values(), resuming.outcome(unbroken))


@pytest.mark.slow
def test_a_soak_with_poisoned_batches_and_two_restarts_ends_as_a_clean_run(tmp_path):
    clean, dirty = resuming.soak_data()
    for part in range(3):
        in_new_process(resuming.__name__, tmp_path, part)
    survivor, reference = keras.saving.load_model(tmp_path / "soak.keras"), attached()
    fit(reference, clean)
    assert (len(dirty), survivor.optimizer.skipped_steps.numpy()) == (2000, 100)
    assert_close(survivor.get_weights(), reference.get_weights(), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_stock_keras_loads_an_attached_float32_model(tmp_path):
    model = attached("float32")
    fit(model, batches(2))
    model.save(tmp_path / "model.keras")
    script = (
        "import sys, keras; model = keras.saving.load_model(sys.argv[1]);"
        "assert 'mixedgrad' not in sys.modules and model.optimizer.iterations.numpy() == 2"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model.keras"], check=True, timeout=200
    )


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"], ids=["Adam", "Keras's wrapper"])
@pytest.mark.parametrize("built", [True, False])
def test_weights_from_a_stock_run_restore_the_optimizer(tmp_path, policy, built):
    stock = compiled(classifier(policy))
    fit(stock, batches(3))
    stock.save_weights(tmp_path / "stock.weights.h5")
    model = attached(optimizer=mg.LossScaleOptimizer(keras.optimizers.Adam(), 2))
    if built:
        fit(model, batches(1))
    model.load_weights(tmp_path / "stock.weights.h5")
    model.optimizer.build(model.trainable_weights)
    inner = getattr(stock.optimizer, "inner_optimizer", stock.optimizer)
    assert_same(values(model.optimizer.inner_optimizer.variables), values(inner.variables))
    assert model.optimizer.dynamic_scale.numpy() == (
        2 if inner is stock.optimizer else stock.optimizer.dynamic_scale.numpy()
    )


def test_state_from_another_optimizer_is_refused_whole(tmp_path):
    stock = compiled(classifier(), keras.optimizers.SGD(momentum=0.9))
    fit(stock, batches(1))
    stock.save_weights(tmp_path / "sgd.weights.h5")
    model = attached()
    fit(model, batches(2))
    before = values(model.optimizer.variables)
    with pytest.raises(ValueError, match="from another optimizer"):
        model.load_weights(tmp_path / "sgd.weights.h5")
    assert_same(values(model.optimizer.variables), before)


def test_a_model_saved_before_its_first_step_loads(tmp_path):
    model = attached()
    model.save(tmp_path / "fresh.keras")
    loaded = mg.attach(keras.saving.load_model(tmp_path / "fresh.keras"))
    for each in (model, loaded):
        fit(each, batches(2))
    assert_same(state(loaded), state(model))


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade mixedgrad"):
        mg.LossScaleOptimizer(keras.optimizers.SGD()).load_own_variables({"format_version": 2})


@pytest.mark.parametrize(
    "file", ["format1.keras", "format1.weights.h5", "format1-1", "keras_wrapper.keras"]
)
def test_files_from_the_first_release_open_whole(file):
    """Written with Keras 3.10. Never regenerate these files: add new ones beside them."""
    if "wrapper" in file:
        keras.config.set_dtype_policy("mixed_float16")  # Or Keras itself would drop the state.
    if file.endswith(".keras"):
        model = mg.attach(keras.saving.load_model(FIXTURES / file))
    else:
        model = resuming.fixture_model()
        model.optimizer.build(model.trainable_weights)
        if file.endswith(".h5"):
            model.load_weights(FIXTURES / file)
        else:
            tf.train.Checkpoint(model=model, optimizer=model.optimizer).restore(
                str(FIXTURES / file)
            ).expect_partial()
    expected = np.load(FIXTURES / ("keras_wrapper.npz" if "wrapper" in file else "format1.npz"))
    assert_same(resuming.outcome(model), expected.values())


def test_install_recovers_the_state_that_keras_drops_from_its_own_wrappers_file():
    with mg.install():
        model = keras.saving.load_model(FIXTURES / "keras_wrapper.keras")
    assert_same(resuming.outcome(model), np.load(FIXTURES / "keras_wrapper.npz").values())
