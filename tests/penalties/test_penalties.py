import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from mixedgrad.layers import (
    Derivative,
    GradientPenalty,
    JacobianPenalty,
    SpectralPenalty,
    without_penalties,
)
from tests.support import STOCK_TAPE, array, assert_close, digits, mlp, normal, relative_error
from tests.training.models import classifier, compiled

W = np.float32([[1, 2], [3, -1], [0, 0.5]])
every_penalty = pytest.mark.parametrize(
    "penalty", [JacobianPenalty, GradientPenalty, SpectralPenalty]
)


def linear(weights=W):
    dense = layers.Dense(weights.shape[1])
    dense.build((None, len(weights)))
    dense.kernel.assign(weights)
    return dense


def added_loss(layer, x):
    layer(x, training=True)
    (loss,) = layer.losses
    return loss


G = np.linalg.norm(W.sum(1))
CLOSED_FORMS = [
    (JacobianPenalty, {"projections": None}, np.sum(W**2) / 2),
    (GradientPenalty, {}, (G - 1) ** 2),
    (GradientPenalty, {"target": 0}, G**2),
    (GradientPenalty, {"target": 5}, (G - 5) ** 2),
    (GradientPenalty, {"target": 5, "one_sided": True}, 0),
    (SpectralPenalty, {"iterations": 30}, np.linalg.norm(W, 2) ** 2 / 2),
]


@pytest.mark.core
@pytest.mark.quick
@pytest.mark.parametrize(("penalty", "options", "expected"), CLOSED_FORMS)
def test_closed_forms_on_a_linear_model(run, penalty, options, expected):
    layer, x = penalty(linear(), 0.5, **options), normal(4, 3)
    assert_close(layer(x), array(x) @ W)
    assert layer.losses == []
    assert_close(run(lambda x: added_loss(layer, x), x), 0.5 * expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "result"), [("float16", "float32"), ("float32", "float32"), ("float64", "float64")]
)
def test_the_functions_give_one_wide_value_for_each_example(run_without_xla, dtype, result):
    f = lambda x: x @ tf.cast(W, dtype)

    def norms(x):
        p = mg.penalties
        return [
            p.squared_jacobian_norm(f, x),
            p.gradient_norm(f, x),
            p.spectral_norm(f, x, iterations=30, seed=0),
        ]

    results = run_without_xla(norms, normal(2, 3, dtype=dtype))
    assert {each.dtype.name for each in results} == {result}
    assert_close(tf.stack(results, 1), [[np.sum(W**2), G, np.linalg.norm(W, 2)]] * 2, rtol=1e-4)


def test_the_spectral_norms_gradient_is_the_top_singular_pair():
    w = tf.constant(W)
    ours = mg.grad(
        lambda w: mg.penalties.spectral_norm(lambda x: x @ w, normal(1, 3), iterations=40)[0]
    )(w)
    u, _, vt = np.linalg.svd(W)
    assert_close(ours, np.outer(u[:, 0], vt[0]), atol=1e-4)


def test_interpolate_picks_one_point_on_each_line(run):
    points = run(
        lambda: mg.penalties.interpolate(tf.zeros([2000, 2, 2]), tf.ones([2000, 2, 2]), seed=1)
    ).numpy()
    assert (points == points[:, :1, :1]).all()
    assert_close(np.percentile(points, [0, 25, 50, 100]), [0, 0.25, 0.5, 1], atol=0.04)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("projections", [1, 3])
def test_the_estimator_is_unbiased_and_draws_anew_on_each_step(jit, projections):
    layer, x = JacobianPenalty(linear(), 2.0, projections=projections), normal(500, 3)
    layer(x)
    by_function = lambda x: tf.reduce_mean(
        mg.penalties.squared_jacobian_norm(layer.layer, x, projections=projections)
    )
    for function in (lambda x: added_loss(layer, x), by_function):
        step = tf.function(function, jit_compile=jit, autograph=False)
        draws = [float(step(x)) for _ in range(20)]
        assert len(set(draws)) == 20
        assert np.mean(draws) == pytest.approx(np.sum(W**2), rel=0.01)


@pytest.mark.parametrize("jit", [False, True])
def test_every_kth_step_counts_k_times(jit):
    layer, x = JacobianPenalty(linear(), 2.0, projections=None, every=3), normal(2, 3)
    layer(x)
    gradient = lambda x: mg.value_and_grad(lambda _: added_loss(layer, x))(layer.layer.kernel)
    step = tf.function(gradient, jit_compile=jit, autograph=False)
    assert_close([step(x) for _ in range(4)], [(k * np.sum(W**2), 2 * k * W) for k in (3, 0, 0, 3)])


def test_between_turns_the_work_is_skipped():
    calls = tf.Variable(0, trainable=False)

    @tf.custom_gradient
    def counted(x):
        return tf.identity(x), lambda dy: dy * tf.cast(calls.assign_add(1) > 0, dy.dtype)

    layer = JacobianPenalty(layers.Lambda(counted), every=4)
    layer(normal(2, 3))
    step = tf.function(lambda x: added_loss(layer, x), autograph=False)
    for _ in range(8):
        step(normal(2, 3))
    assert calls.numpy() == 2


@every_penalty
def test_norms_have_a_finite_gradient_at_zero(run, penalty):
    layer, x = penalty(linear(0 * W)), normal(2, 3)
    layer(x)
    assert_close(
        run(lambda x: mg.grad(lambda _: added_loss(layer, x))(layer.layer.kernel), x), 0 * W
    )


@pytest.mark.each_once
@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("penalty", "options"), [(JacobianPenalty, {"projections": None}), (GradientPenalty, {})]
)
def test_attached_float16_weight_gradients_are_within_1_percent_of_float64(penalty, options):
    half, exact = (
        mlp(8, *[32] * 12, 4, activation="sigmoid", dtype=d) for d in ("mixed_float16", "float64")
    )
    exact.set_weights(half.get_weights())
    x = normal(32, 8, dtype=tf.float64)
    with STOCK_TAPE() as outer:
        with STOCK_TAPE() as inner:
            inner.watch(x)
            y = exact(x)
        j = inner.batch_jacobian(y, x)
        values = (
            tf.reduce_sum(j**2, [1, 2]) / 2
            if options
            else (tf.norm(tf.reduce_sum(j, 1), axis=1) - 1) ** 2
        )
        loss = tf.reduce_mean(values)
    expected = outer.gradient(loss, exact.weights[:-1])

    class Keeper(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            variable.assign(gradient)

    model = mg.attach(keras.Sequential([keras.Input((8,)), penalty(half, 1.0, **options)]))
    model.compile(Keeper(), lambda y, prediction: 0 * prediction[:, 0])
    model.train_on_batch(x, np.zeros(32))
    assert max(map(relative_error, half.weights[:-1], expected)) < 0.01


class Subclassed(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.blocks = [inner]

    def call(self, x, training=False):
        return self.blocks[0](x)


def in_model(kind, layer):
    if kind == "subclassed":
        return Subclassed(layer)
    inputs = keras.Input((64,))
    return (
        keras.Sequential([inputs, layer])
        if kind == "sequential"
        else keras.Model(inputs, layer(inputs))
    )


@pytest.mark.each_once
@pytest.mark.slow
@every_penalty
@pytest.mark.parametrize(
    ("kind", "jit"), [("sequential", False), ("functional", True), ("subclassed", False)]
)
def test_fit_is_the_same_attached_or_not_and_logs_the_penalty(penalty, kind, jit):
    def train(attach):
        layer = penalty(classifier(dropout=0.25), 0.1, seed=0, name="mine")
        model = compiled(attach(in_model(kind, layer)), keras.optimizers.SGD(0.1), jit_compile=jit)
        off = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: layer.strength.assign(0))
        x, y = digits(40)
        history = model.fit(
            x, y, 16, 2, verbose=0, shuffle=False, callbacks=[off], validation_data=(x, y)
        ).history
        assert len(model.evaluate(x, y, verbose=0)) == 2
        bare = without_penalties(model)
        assert not any(isinstance(each, penalty) for each in bare._flatten_layers())
        assert list(map(id, bare.trainable_weights)) == list(map(id, model.trainable_weights))
        assert_close(bare.predict(x, verbose=0), model.predict(x, verbose=0))
        assert any(each is layer for each in model._flatten_layers())
        return history, model.get_weights()

    history, weights = train(mg.attach)
    assert history["mine"][0] > 0 == history["mine"][1]
    assert "val_mine" not in history
    assert history.pop("skipped_steps") == [0, 0]
    assert_close((history, weights), train(lambda model: model), rtol=1e-3, atol=1e-4)


@every_penalty
def test_the_wrapped_layer_runs_once_for_each_step(penalty):
    plain, wrapped, x = classifier(dropout=0.5), classifier(dropout=0.5), digits(8)[0]
    layer = penalty(wrapped)
    layer(x)
    assert_close(layer(x, training=True), plain(x, training=True))
    assert_close([v.value for v in wrapped.variables], [v.value for v in plain.variables])


def test_inference_traces_no_more_than_the_wrapped_layer():
    model = mlp(3, 4, 2)

    def op_types(layer):
        layer(normal(1, 3))
        graph = (
            tf.function(lambda x: layer(x)).get_concrete_function(tf.TensorSpec([None, 3])).graph
        )
        return [op.type for op in graph.get_operations()]

    assert op_types(JacobianPenalty(model)) == op_types(model)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 4 + 9 + 25),
        ({"inputs": "a"}, 4 + 25),
        ({"outputs": 0}, 4 + 9),
        ({"inputs": ["b"], "outputs": [1]}, 0),
    ],
)
def test_several_inputs_and_outputs_with_integers_left_out(options, expected):
    inputs = {
        "a": keras.Input((1,), name="a"),
        "b": keras.Input((1,), name="b"),
        "n": keras.Input((1,), dtype="int32", name="n"),
    }
    outputs = [
        2 * inputs["a"] + 3 * inputs["b"],
        5 * inputs["a"] + keras.ops.cast(inputs["n"], "float32"),
    ]
    layer = JacobianPenalty(keras.Model(inputs, outputs), 2.0, projections=None, **options)
    same = tf.ones([2, 1])
    assert_close(added_loss(layer, {"a": same, "b": same, "n": tf.ones([2, 1], "int32")}), expected)


@pytest.mark.each_once
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.filterwarnings("ignore:mixedgrad can't vectorize", "ignore:Under XLA, a penalty")
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("options", [{}, {"every": 2}, {"projections": None}], ids=str)
def test_masks_reach_a_recurrent_layer_and_it_trains(jit, options):
    def train(**mode):
        keras.utils.set_random_seed(0)
        # XLA draws other random numbers, but with one output the only direction is ±1.
        units = 3 if "projections" in options else 1
        penalty = JacobianPenalty(layers.LSTM(units), 1.0, name="penalty", **options)
        model = keras.Sequential(
            [keras.Input((None,), dtype="int32"), layers.Embedding(5, 2, mask_zero=True), penalty]
        )
        assert_close(model(np.array([[1, 2, 0, 0]]), training=True), model(np.array([[1, 2]])))
        mg.attach(model).compile("sgd", "mse", **mode)
        return model.fit(
            np.array([[1, 2, 0], [3, 4, 1]] * 2), np.ones([4, units]), 2, verbose=0, shuffle=False
        ).history, model.get_weights()

    assert_close(train(jit_compile=jit), train(run_eagerly=True), rtol=1e-3, atol=1e-5)


def test_a_large_input_is_not_rounded_by_the_wrapper():
    layer = JacobianPenalty(layers.Rescaling(1e-3, dtype="float32"), dtype="mixed_float16")
    assert_close(layer(tf.constant([[70000.0]]), training=True), [[70]])


@pytest.mark.each_once
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: JacobianPenalty(m, 0.3, projections=2, every=2, seed=5, outputs=0),
        lambda m: GradientPenalty(m, target=0, one_sided=True),
        lambda m: SpectralPenalty(m, iterations=2),
        lambda m: Derivative(m, ("value", "laplacian"), features=[1]),
    ],
)
@pytest.mark.parametrize("inner", [lambda: mlp(3, 4, 2), lambda: layers.Dense(2, "tanh")])
def test_layers_round_trip_and_export(tmp_path, wrap, inner):
    inputs, x, layer = keras.Input((3,)), normal(2, 3), wrap(inner())
    model = keras.Model(inputs, layer(inputs))
    model(x, training=True)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    own = lambda each: {k: v for k, v in each.get_config().items() if k not in ("layer", "dtype")}
    assert own(loaded.layers[1]) == own(layer)
    assert_close([loaded(x, training=True), loaded.losses], [model(x, training=True), model.losses])
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    assert_close(exported.serve(x), model(x))


@pytest.mark.parametrize("jit", [False, True])
def test_a_derivative_layer_trains_the_same_attached_or_not(jit):
    def train(attach):
        keras.utils.set_random_seed(0)
        model = attach(keras.Sequential([keras.Input((2,)), Derivative(mlp(2, 8, 1), "laplacian")]))
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit)
        model.layers[0].layer.layers[-1].bias.trainable = False
        return model.fit(normal(40, 2), np.ones([40, 1]), 16, 3, verbose=0, shuffle=False).history[
            "loss"
        ]

    losses = train(mg.attach)
    assert losses[-1] < losses[0]
    assert_close(losses, train(lambda model: model), rtol=1e-4)


def test_warnings_for_a_softmax_and_for_float16_on_the_stock_tape():
    with pytest.warns(UserWarning, match="logits"):
        GradientPenalty(layers.Dense(3, "softmax"))(normal(2, 3), training=True)
    with pytest.warns(UserWarning, match="attach"), STOCK_TAPE():
        JacobianPenalty(layers.Dense(3, dtype="mixed_float16"))(normal(2, 3), training=True)


def test_only_integer_inputs_is_an_error_with_the_remedy():
    with pytest.raises(ValueError, match="from the embedding onward"):
        JacobianPenalty(layers.Embedding(3, 2))(tf.ones([2, 1], "int32"), training=True)


@pytest.mark.parametrize(
    ("cls", "option"),
    [
        (JacobianPenalty, {"layer": tf.sin}),
        (JacobianPenalty, {"strength": -1}),
        (JacobianPenalty, {"strength": np.nan}),
        (JacobianPenalty, {"projections": 0}),
        (JacobianPenalty, {"every": 1.5}),
        (JacobianPenalty, {"inputs": []}),
        (JacobianPenalty, {"seed": "a"}),
        (GradientPenalty, {"target": -1}),
        (GradientPenalty, {"one_sided": "yes"}),
        (SpectralPenalty, {"iterations": 0}),
        (Derivative, {"kind": "curl"}),
        (Derivative, {"features": "x"}),
    ],
)
def test_wrong_arguments_are_refused_in_the_constructor(cls, option):
    with pytest.raises(ValueError, match=f"Received: {next(iter(option))}="):
        cls(**({"layer": layers.Dense(1)} | option))


def test_a_penalty_acts_in_fit_though_the_model_tells_it_nothing():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            linear = keras.layers.Dense(1, kernel_initializer="ones")
            self.penalty = mg.layers.GradientPenalty(linear, 1.0)

        def call(self, x):
            return self.penalty(x)

    model, x = mg.attach(Model()), np.zeros([2, 9], "float32")
    model.compile(keras.optimizers.SGD(0.0), "mse")
    assert model.fit(x, x[:, :1], verbose=0).history["loss"] == [pytest.approx((3 - 1) ** 2)]
    assert model.evaluate(x, x[:, :1], verbose=0, return_dict=True)["loss"] == 0
