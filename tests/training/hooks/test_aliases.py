"""Every public name of the stock tape, and the libraries that use one."""

import contextlib
import functools
import inspect
import pathlib
import subprocess
import sys
import types

import pytest
import tensorflow as tf

import mixedgrad as mg
from mixedgrad._tf.patches import Patch
from tests.support import STOCK_TAPE

pytestmark = pytest.mark.quick


@pytest.mark.core
@pytest.mark.parametrize(
    "path",
    [
        *("", "autodiff", "compat.v1", "compat.v2", "compat.v2.autodiff"),
        *(f"compat.{outer}.compat.{inner}" for outer in ("v1", "v2") for inner in ("v1", "v2")),
    ],
)
def test_install_reaches_each_alias_and_gives_it_back(path):
    module = functools.reduce(getattr, filter(None, path.split(".")), tf)
    with mg.install():
        assert type(module.GradientTape()) is mg.GradientTape
    assert module.GradientTape is STOCK_TAPE


@pytest.mark.parametrize("context", [contextlib.nullcontext, mg.install])
def test_our_tape_is_a_gradient_tape(context):
    with context():

        class Subclass(tf.GradientTape):
            pass

        assert all(isinstance(cls(), tf.GradientTape) for cls in (mg.GradientTape, STOCK_TAPE))
        assert issubclass(mg.GradientTape, tf.GradientTape)
        assert isinstance(Subclass(), Subclass)
        assert not isinstance(mg.GradientTape(), Subclass)


def test_our_tape_inherits_no_public_method():
    methods = [name for name, _ in inspect.getmembers(STOCK_TAPE, inspect.isfunction)]
    public = {name for name in methods if name.startswith("__") or not name.startswith("_")}
    assert "gradient" in public <= set(vars(mg.GradientTape))


def test_patches_of_one_name_may_end_in_any_order():
    module = types.SimpleNamespace(name="original")
    first, second = (Patch(module, "name", each.format) for each in ("first({})", "second({})"))
    first.__enter__()
    with second:
        assert module.name == "second(first(original))"
        first.__exit__()
        assert module.name == "second(original)"
    assert module.name == "original"


@pytest.mark.slow
def test_an_alias_that_is_imported_late_is_reached_too():
    script = """
import keras, numpy as np, mixedgrad as mg
tapes = []

class Probe(keras.Model):
    def train_step(self, data):
        tapes.append(type(alias.GradientTape()))
        return {}

import tensorflow as alias
model = mg.attach(Probe())
model.compile(run_eagerly=True)
model.built = True
model.train_on_batch(np.ones(1))
import tensorflow.compat.v2 as alias
model.train_on_batch(np.ones(1))
with mg.install():
    import tensorflow.compat.v1 as alias
    tapes.append(type(alias.GradientTape()))
assert tapes == [mg.GradientTape] * 3 and type(alias.GradientTape()) is not mg.GradientTape
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)


@pytest.mark.cells
def test_tf_keras_and_tensorflow_probability_run_on_our_tape():
    # In a process of its own, because importing tf_keras changes TensorFlow.
    command = [sys.executable, "-m", "tests.training.hooks.other_libraries"]
    subprocess.run(command, check=True, timeout=400, cwd=pathlib.Path(__file__).parents[3])
