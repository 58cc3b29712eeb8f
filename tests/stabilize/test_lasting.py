"""A repair holds wherever the model goes."""

import gc
import json
import pathlib
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from mixedgrad._tf.patches import Patch
from tests.stabilize import cases
from tests.support import KERAS, array, digits, relative_error, values, with_int4
from tests.training.models import assert_same, compiled, skipping, state

X, Y = digits(64)


def repaired(kind="Sequential"):
    model, exact = cases.pair(kind)
    mg.stabilize(model, X[:16])
    return model, exact


def steps(model):
    return [array(each) for each in model.optimizer.inner_optimizer.momentums]


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_in_steps_that_were_traced_before_it(jit_compile):
    model, exact = cases.pair()
    for each in (model, exact):
        inner = keras.optimizers.SGD(1e-3, momentum=0.5)
        mg.attach(each, kernels="emulated")
        compiled(each, mg.LossScaleOptimizer(inner), jit_compile=jit_compile and each is model)
    with skipping("stabilize"):
        model.fit(X, Y, 64, verbose=0)
    assert np.isnan(model.predict(X, verbose=0)).any()
    assert np.isnan(model.evaluate(X, Y, verbose=0)[0])
    before = state(model)
    mg.stabilize(model, X[:16], Y[:16])
    assert_same(state(model)[:-4], before[:-4])  # The metrics hold that NaN.
    assert relative_error(model.predict(X, verbose=0), exact(X)) < 0.01
    assert relative_error(*(each.evaluate(X, Y, verbose=0)[0] for each in (model, exact))) < 0.01
    for each in (model, exact):
        each.fit(X, Y, 64, verbose=0)
    assert max(map(relative_error, steps(model), steps(exact))) < 0.02


def test_in_stock_fit_and_under_autograph():
    model, exact = repaired()
    assert relative_error(tf.function(lambda x: model(x))(X), exact(X)) < 0.01
    losses = compiled(model).fit(X, Y, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_under_a_strategy(strategy):
    with strategy.scope():
        model = mg.attach(compiled(cases.pair()[0]))
    mg.stabilize(model, X, Y)
    history = model.fit(X, Y, epochs=3, verbose=0).history
    assert history["loss"][-1] < history["loss"][0]
    assert history["skipped_steps"][-1] == 0


def test_in_methods_that_are_tf_functions():
    class Decorated(cases.Subclassed):
        @tf.function
        def call(self, x):
            return super().call(x)

    model, exact = cases.in_policy("mixed_float16", Decorated), cases.pair()[1]
    model.own = tf.function(lambda x: model(x))
    assert np.isnan([model(X), model.own(X)]).any((1, 2)).all()
    mg.stabilize(model, X)
    model.set_weights([each / 2 for each in exact.get_weights()])  # No trace may hold the old ones.
    exact.set_weights(model.get_weights())
    assert max(relative_error(each, exact(X)) for each in (model(X), model.own(X))) < 0.01


@pytest.mark.core
@with_int4
def test_after_quantizing():
    model, exact = repaired()
    for each in (model, exact):
        each.get_layer("wild").parts["down"][0].quantize("int4")
    assert relative_error(model(X), exact(X)) < 0.01


@pytest.mark.core
def test_through_a_keras_file_uncompiled(tmp_path):
    model = repaired("Sequential")[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same([loaded(X)], [model(X)])


@pytest.mark.core
@pytest.mark.slow
@pytest.mark.skipif(KERAS < (3, 11), reason="Keras saves no layer that is in a dictionary's list.")
@pytest.mark.parametrize("kind", cases.KINDS)
def test_through_a_keras_file_with_the_optimizer(tmp_path, kind):
    model = mg.attach(compiled(repaired(kind)[0], mg.LossScaleOptimizer(keras.optimizers.Adam())))
    model.train_on_batch(X, Y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(model)
    assert_same([loaded(X)], [model(X)])
    assert_same(values(loaded.optimizer.variables), values(model.optimizer.variables))
    loaded.save(tmp_path / "again.keras")
    again = keras.saving.load_model(tmp_path / "again.keras", compile=False)
    assert not again.compiled
    assert_same([again(X)], [model(X)])
    assert not mg.stabilize(again, X[:16]).layers


@with_int4
def test_inside_a_larger_model_and_with_quantized_weights(tmp_path):
    inner = cases.pair("Functional")[0]
    inner.get_layer("logits").quantize("int4")
    mg.stabilize(inner, X[:16])
    outer = keras.Sequential([keras.Input((64,)), inner, keras.layers.Dense(2)])
    outer.save(tmp_path / "outer.keras")
    assert_same([keras.saving.load_model(tmp_path / "outer.keras")(X)], [outer(X)])


def test_a_model_with_no_repair_is_saved_as_ever(tmp_path):
    repaired()
    cases.pair()[0].save(tmp_path / "plain.keras")
    assert b"mixedgrad" not in zipfile.ZipFile(tmp_path / "plain.keras").read("config.json")


SAVED = pathlib.Path(__file__).with_name("repair1.keras")
opens_it = pytest.mark.skipif(KERAS < (3, 15), reason="Keras can't read a newer Keras's config.")


@opens_it
def test_a_file_of_the_first_format():
    exact, model = cases.pair()[1], keras.saving.load_model(SAVED)
    exact.set_weights(model.get_weights())
    assert relative_error(model(X), exact(X)) < 0.01


def edited(folder, change):
    with zipfile.ZipFile(SAVED) as source, zipfile.ZipFile(folder / "edited.keras", "w") as copy:
        config = json.loads(source.read("config.json"))
        change(config["config"])
        for name in source.namelist():
            copy.writestr(name, json.dumps(config) if name == "config.json" else source.read(name))
    return folder / "edited.keras"


@opens_it
def test_a_newer_format_is_refused_and_a_missing_layer_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"Received: format 2\. Upgrade"):
        keras.saving.load_model(edited(tmp_path, lambda each: each.update(format_version=2)))
    with pytest.warns(UserWarning, match="wild_down was moved.*stabilize on it again"):
        keras.saving.load_model(edited(tmp_path, lambda c: c["moves"][-1]["route"].append(["x"])))


@pytest.mark.slow
def test_in_a_saved_model_that_runs_without_keras_or_mixedgrad(tmp_path):
    model, exact = repaired()
    model.export(tmp_path / "served", verbose=False)
    np.save(tmp_path / "x.npy", X)
    script = (
        "import numpy as np, tensorflow as tf;"
        "model = tf.saved_model.load('served'); np.save('y.npy', model.serve(np.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert relative_error(np.load(tmp_path / "y.npy"), exact(X)) < 0.01


@pytest.mark.parametrize(
    "damage",
    [
        lambda config: config.pop("moves"),
        lambda config: config.pop("format_version"),
        lambda config: config["moves"][0].pop("route"),
        lambda config: config.update(model=None),
    ],
)
def test_a_damaged_envelope_is_named(tmp_path, damage):
    with pytest.raises(ValueError, match=r"config\.json lacks `\w+`.*call load_weights"):
        keras.saving.load_model(edited(tmp_path, damage))


@pytest.mark.core
@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras", "model.h5"])
def test_through_a_file_that_is_loaded_as_weights(tmp_path, name):
    build = lambda: cases.around(keras.ops.square, "mixed_float16", keras.layers.Rescaling(1.0))
    model, other, x = build(), build(), np.full([1, 2], 300.0)
    mg.stabilize(model, x)
    (model.save_weights if "weights" in name else model.save)(tmp_path / name)
    assert np.isinf(other.predict(x, verbose=0)).all()
    other.load_weights(tmp_path / name)
    assert other.predict(x, verbose=0).tolist() == [[90000] * 2]


@pytest.mark.core
@pytest.mark.parametrize("kind", cases.KINDS)
def test_in_a_clone(kind):
    model = repaired(kind)[0]
    (clone := keras.models.clone_model(model)).set_weights(model.get_weights())
    assert_same([clone(X)], [model(X)])


@pytest.mark.core
@pytest.mark.finetune
def test_through_a_preset(tmp_path):
    import keras_hub

    sizes = {"num_layers": 1, "num_heads": 1, "hidden_dim": 4, "intermediate_dim": 4}
    backbone = keras_hub.models.GPT2Backbone(8, **sizes, dtype="mixed_float16")
    backbone.token_embedding.embeddings.assign(backbone.token_embedding.embeddings * 1e7)
    x = {"token_ids": np.eye(2), "padding_mask": np.ones([2, 2])}
    assert mg.stabilize(backbone, x).layers
    backbone.save_to_preset(tmp_path)
    loaded = keras_hub.models.Backbone.from_preset(str(tmp_path), dtype="mixed_float16")
    assert_same([loaded(x)], [backbone(x)])


@pytest.mark.core
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float32"])
def test_a_new_policy_ends_the_repair(tmp_path, policy):
    (model, exact), other = repaired(), cases.pair(policy=policy)[0]
    for layer in model._flatten_layers():
        layer.dtype_policy = policy
    other.set_weights(exact.get_weights())
    assert model(X).dtype == other(X).dtype
    assert_same([array(model(X))], [array(other(X))])
    model.save(tmp_path / "plain.keras")
    assert b"mixedgrad" not in zipfile.ZipFile(tmp_path / "plain.keras").read("config.json")


@pytest.mark.core
@pytest.mark.parametrize("end", ["dropped", "loaded and dropped", "given another policy"])
def test_the_patches_end_with_the_last_repair(tmp_path, end):
    def users():
        gc.collect()
        sites = Patch._sites.values()
        return sum(site.users.total() for site in sites)

    before, x = users(), tf.constant([[300.0, 400.0]])
    models = []
    for _ in range(2):
        squares = keras.layers.Dot(1, dtype="mixed_float16")
        inputs = keras.Input((2,))
        models.append(keras.Model(inputs, squares([inputs, inputs])))
        mg.stabilize(models[-1], x)
    if "loaded" in end:
        models[1].save(tmp_path / "model.keras")
        models[1] = keras.saving.load_model(tmp_path / "model.keras")
    del models[0], squares, inputs
    assert users() > before
    assert float(models[0](x)[0, 0]) == 250000
    if "dropped" in end:
        models.clear()
    else:
        for layer in (models[0], *models[0].layers):
            layer.dtype_policy = "float32"
        models[0].save(tmp_path / "plain.keras")
    assert users() == before
