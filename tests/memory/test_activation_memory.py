"""`activation_memory` changes what a step keeps, and nothing else."""

import contextlib
import functools
import itertools
import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from mixedgrad._memory.recompute.plans import plan_of
from mixedgrad._memory.recompute.price_search import PriceSearch
from mixedgrad._passes import program
from mixedgrad._tf import rewiring
from tests.memory import reading
from tests.support import STOCK_TAPE, assert_close, gradient, mlp, normal, relative_error, values
from tests.training import models

out_of_reach = pytest.mark.filterwarnings("ignore:activation_memory=.* can't be reached")
RECOMPUTING = functools.partial(mg.GradientTape, activation_memory=0.01)


def step_of(model, share, tape=mg.GradientTape, **options):
    def step(x):
        with tape(**options | ({} if share is None else {"activation_memory": share})) as recording:
            loss = tf.reduce_mean(tf.square(tf.cast(model(x, training=True), "float32")))
        reading.mark()
        return recording.gradient(loss, model.trainable_weights)

    return step


def recomputed(step, x, op_type="MatMul"):
    ops = tf.function(step, autograph=False).get_concrete_function(x).graph.get_operations()
    return [op.name for op in ops if op.type == op_type and "/again" in op.name]


@pytest.fixture
def copies(monkeypatch):
    """Gets each op that is made to run a second time. Nothing is tiled instead."""
    made, clone = [], rewiring.clone
    monkeypatch.setattr(rewiring, "clone", lambda *args: made.append(clone(*args)) or made[-1])
    monkeypatch.setattr(program.Program, "_once_for_its_kind", lambda *_: None)
    return made


@pytest.fixture(scope="module")
def deep():
    """A ReLU's rule reads its result, so each layer keeps one tensor."""
    return mlp(*[16] * 33, activation="relu"), normal(512, 16)


@pytest.mark.parametrize("share", [0.75, 0.5, 0.3])
def test_it_keeps_no_more_than_the_share_and_repeats_no_more_than_it_must(deep, share):
    model, x = deep
    kept = reading.kept_bytes(step_of(model, share), x)
    assert kept <= share * reading.kept_bytes(step_of(model, 1), x)
    # Keeping k of 32 activations leaves at least 32 - k to repeat. A few are checkpoints.
    assert 31 * (1 - share) <= len(recomputed(step_of(model, share), x)) <= 32 * (1 - share) + 2
    assert_close(tf.function(step_of(model, share))(x), step_of(model, None, STOCK_TAPE)(x))


def test_a_share_out_of_reach_gets_the_least_and_a_warning_with_it(deep):
    model, x = deep
    # Stretches of 8, 7, ... 1 layers cover 36, so 8 of 32 activations suffice, and 7 don't.
    with pytest.warns(UserWarning, match=r"activation_memory=0\.05 can't be reached.* 0\.2[56] of"):
        step = tf.function(step_of(model, 0.05))(x)
    assert_close(step, step_of(model, None, STOCK_TAPE)(x))
    assert recomputed(step_of(model, 0.26), x)


@pytest.mark.core
@pytest.mark.quick
@out_of_reach
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_mask_that_is_drawn_again_is_the_same_mask(copies, jit_compile):
    dropouts = [layers.Dropout(0.1) for _ in range(12)]

    def program(x):
        with RECOMPUTING() as tape:
            tape.watch(x)
            y = functools.reduce(lambda x, layer: layer(x, training=True), dropouts, x)
        return y, tape.gradient(y, x)

    y, slope = tf.function(program, jit_compile=jit_compile, autograph=False)(tf.ones([16, 64]))
    assert 0.2 < np.mean(y > 0) < 0.4
    assert_close(slope, y)
    assert "StatelessRandomUniformV2" in {op.type for op in copies}
    assert {int(each.seed_generator.state[1]) for each in dropouts} == {1}


def test_cheap_ops_go_first():
    blocks = [
        each for _ in range(4) for each in (layers.Dense(1024), layers.Activation("softsign"))
    ]
    model, x = keras.Sequential([keras.Input((1024,)), *blocks]), tf.TensorSpec([None, 1024])
    assert recomputed(step_of(model, 0.75), x, "Softsign")
    assert not recomputed(step_of(model, 0.75), x, "MatMul")


def test_xla_does_not_merge_the_copies_with_their_originals():
    model, x = mlp(*[16] * 7, activation="relu"), normal(64, 16)
    plain, recomputing = (reading.compiled_products(step_of(model, share), x) for share in (1, 0.6))
    assert recomputing - plain == len(recomputed(step_of(model, 0.6), x)) > 0


@out_of_reach
def test_on_a_cpu_xla_draws_each_mask_only_when_it_is_needed():
    blocks = [each for _ in range(8) for each in (layers.Dense(64), layers.Dropout(0.5))]
    model, x = keras.Sequential([keras.Input((64,)), *blocks]), tf.TensorSpec([512, 64])
    step = tf.function(step_of(model, 0.01), jit_compile=True, autograph=False)
    schedule = step.experimental_get_compiler_ir(x)(stage="optimized_hlo").split("ENTRY")[1]
    kinds = re.findall(r'op_type="(MatMul|StatelessRandomUniformV2)"', schedule)
    assert sum(kind != "MatMul" for kind, _ in itertools.groupby(kinds)) > 8


@out_of_reach
def test_positions_made_from_floats_stay_constants_for_xla():
    """As in rotary embeddings."""

    def loss(x):
        for _ in range(6):
            x = tf.tanh(x * tf.range(1.0, tf.cast(tf.size(x), "float32") + 1) / 4096)
        return x

    x = normal(4096)
    found = tf.function(lambda x: gradient(loss, x, tape=RECOMPUTING), jit_compile=True)(x)
    assert_close(found, gradient(loss, x, tape=STOCK_TAPE), 1e-4)


def test_an_eager_tape_says_once_that_it_keeps_everything():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        slopes = [gradient(tf.square, tf.constant(3.0), tape=RECOMPUTING) for _ in range(2)]
    assert ["keeps every activation" in str(each.message) for each in caught] == [True]
    assert_close(slopes, [6, 6])


@pytest.mark.parametrize("share", [0, -0.5, 1.5, float("nan"), "half", None, True])
def test_a_share_that_is_none_is_refused(share):
    for call in (mg.GradientTape, mg.install, functools.partial(mg.attach, mlp(1, 1))):
        with pytest.raises(ValueError, match=r"above 0 and up to 1.*Received: activation_memory="):
            call(activation_memory=share)


def hybrid(policy="float32", norm=layers.BatchNormalization):
    """Convolutions, pooling, attention, both norms and dropout."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    inputs = keras.Input((64,))
    x = layers.Conv2D(8, 3, padding="same", use_bias=False)(layers.Reshape((8, 8, 1))(inputs))
    x = layers.Reshape((16, 8))(layers.MaxPooling2D()(layers.ReLU()(norm()(x))))
    normed = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(2, 4, dropout=0.25, seed=1, use_bias=False)(normed, normed)
    x += layers.Dropout(0.25, seed=2)(layers.Dense(8)(layers.Dense(32, "gelu")(x)))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalMaxPooling1D()(x)))


def change_in_fit(model, share, x, y, **options):
    before = values(model.variables)
    models.compiled(model, keras.optimizers.SGD(0.1), **options)
    mg.attach(model, activation_memory=share, kernels="emulated")
    model.fit(x, y, 16, shuffle=False, verbose=0)
    return [
        after.astype(float) - start
        for after, start in zip(values(model.variables), before, strict=True)
    ]


@out_of_reach
@pytest.mark.parametrize(
    ("policy", "jit_compile", "limit"),
    [
        ("float32", False, 1e-4),
        ("mixed_bfloat16", True, 0.03),
        pytest.param("mixed_float16", True, 0.005, marks=pytest.mark.cells),
    ],
)
def test_fit_changes_weights_statistics_and_seeds_as_the_plain_step_does(
    copies, policy, jit_compile, limit
):
    x, y = models.batches(1, 16)[0]
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(17)  # Its batch size is unknown.
    plain, recomputing = (
        change_in_fit(hybrid(policy), share, data, None, jit_compile=jit_compile)
        for share in (1, 0.1)
    )
    assert max(map(relative_error, recomputing, plain)) < limit
    assert {"Conv2D", "Softmax", "MaxPool"} <= {op.type for op in copies}


@out_of_reach
def test_under_a_strategy_with_replicas_that_wait_for_each_other(strategy, copies):
    def change(share):
        with strategy.scope():
            keras.utils.set_random_seed(0)
            stack = [
                layers.Dense(16),
                layers.BatchNormalization(synchronized=True),
                layers.Dense(16, "tanh"),
                layers.Dense(16, "tanh"),
                layers.Dense(10),
            ]
            model = keras.Sequential([keras.Input((64,)), *stack])
            return change_in_fit(model, share, *models.batches(1)[0])

    assert_close(change(0.1), change(1), atol=1e-6)
    assert len({op.device for op in copies}) == 2
    assert all(x.device == op.device for op in copies for x in op.inputs if "/again" in x.name)


@out_of_reach
@pytest.mark.parametrize("jit_compile", [False, True])
def test_with_a_penalty(copies, jit_compile):
    def change(share):
        keras.utils.set_random_seed(0)
        penalized = mg.layers.JacobianPenalty(mlp(64, *[16] * 6, 10), 0.5, projections=1, seed=0)
        model = keras.Sequential([keras.Input((64,)), penalized])
        return change_in_fit(model, share, *models.batches(1)[0], jit_compile=jit_compile)

    assert_close(change(0.1), change(1), atol=1e-6)
    assert any(op.name.count("/again") == 2 for op in copies)


def chain(x, length=6):
    for _ in range(length):
        x = tf.sin(x @ normal(4, 4))
    return x


@pytest.mark.each_once
@out_of_reach
@pytest.mark.parametrize(
    "outer", ["ours", "stock", "ours, of a call", "stock, of a call", "a Jacobian"]
)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_backward_pass_that_recomputes_can_be_differentiated(outer, jit_compile):
    inner, x = lambda x: gradient(chain, x, tape=RECOMPUTING), normal(2, 4)
    if "call" in outer:
        inner = tf.function(inner, jit_compile=jit_compile)

    def program(x):
        if outer != "a Jacobian":
            return gradient(inner, x, tape=STOCK_TAPE if "stock" in outer else RECOMPUTING)
        with mg.GradientTape() as tape:
            tape.watch(x)
            y = inner(x)
        return tf.reduce_sum(tape.jacobian(y, x, mode="reverse"), [0, 1])

    expected = gradient(lambda x: gradient(chain, x, tape=STOCK_TAPE), x, tape=STOCK_TAPE)
    assert_close(tf.function(program, jit_compile=jit_compile)(x), expected, rtol=1e-3, atol=1e-4)


@out_of_reach
@pytest.mark.parametrize("case", ["a source in the middle", "watched in the middle", "a pause"])
def test_an_outer_tape_sees_the_copies_as_it_saw_the_originals(case):
    def program(x, tape):
        with tape() as outer:
            if case != "watched in the middle":
                outer.watch(x)
            with tape() as inner:
                inner.watch(x)
                with outer.stop_recording() if case == "a pause" else contextlib.nullcontext():
                    middle = chain(x, 2)
                if case == "watched in the middle":
                    outer.watch(middle)
                y = chain(middle) * (x if case == "a pause" else 1)
            slope = inner.gradient(y, x)
        return outer.gradient(slope, x if case == "a pause" else middle)

    x = normal(2, 4)
    found, plain = (
        tf.function(program, autograph=False)(x, each) for each in (RECOMPUTING, mg.GradientTape)
    )
    assert_close(found, plain, rtol=1e-4)


@out_of_reach
def test_stacked_recurrent_layers_run_again_unless_a_weight_has_changed():
    recurrent = [layers.SimpleRNN(4, return_sequences=True) for _ in range(3)]
    model, x = keras.Sequential([keras.Input((20, 4)), *recurrent]), normal(8, 20, 4)
    assert len(recomputed(step_of(model, 0.5), x, "While")) == 2
    expected = step_of(model, None, STOCK_TAPE)(x)
    for jit_compile in (False, True):
        assert_close(tf.function(step_of(model, 0.5), jit_compile=jit_compile)(x), expected)

    def rewriting(x, training):
        y = model(x)
        recurrent[0].cell.bias.assign(recurrent[0].cell.bias + 1)
        return y

    rewriting.trainable_weights = model.trainable_weights
    assert not any(
        recurrent[0].name + "/" in name for name in recomputed(step_of(rewriting, 0.1), x, "While")
    )


@out_of_reach
def test_a_kept_maximum_is_found_among_recomputed_values(monkeypatch):
    """A compiler may round a copy otherwise than its original. Here each copy is 0.1% off."""
    clone, off = rewiring.clone, []

    def rounded_otherwise(op, inputs, after):
        return clone(op, off[-1:] if op.type == "Softsign" else inputs, after)

    def loss(x):
        off.append(x * 1.001)
        return tf.square(tf.reduce_max(tf.nn.softsign(x), 1))

    monkeypatch.setattr(rewiring, "clone", rounded_otherwise)
    monkeypatch.setattr(PriceSearch, "cheapest", lambda self, _: only_the_largest(self._problem))
    x = normal(4, 64)
    found = tf.function(lambda x: gradient(loss, x, tape=RECOMPUTING))(x)
    assert_close(found, gradient(loss, x, tape=STOCK_TAPE), rtol=0.01)


def only_the_largest(problem):
    sizes = [sum(problem.size[each] for each in outputs) for outputs in problem.outputs]
    return plan_of(problem, np.array(sizes) == max(sizes))


@out_of_reach
@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed):
    unary = (
        tf.tanh,
        tf.nn.softmax,
        tf.stop_gradient,
        tf.nn.silu,
        lambda x: x @ normal(4, 4),
        tf.recompute_grad(lambda x: tf.sin(tf.sin(x))),
        lambda x: x - tf.reduce_max(x, 1, True),
    )
    binary = (tf.add, tf.multiply, tf.maximum, lambda x, y: tf.where(x > 0, x, y))

    def program(x):
        random, made = np.random.default_rng(seed), [x]
        for _ in range(30):
            other = made[random.integers(len(made))]
            is_unary = random.random() < 0.6
            made.append(
                random.choice(unary)(made[-1])
                if is_unary
                else random.choice(binary)(made[-1], other)
            )
        return made[-1] * tf.add_n(made[::7])

    x = normal(8, 4, seed=seed)
    tape = functools.partial(mg.GradientTape, activation_memory=(seed + 1) / 8)
    found = tf.function(
        lambda x: gradient(program, x, tape=tape), jit_compile=seed % 2 == 1, autograph=False
    )(x)
    assert_close(found, gradient(program, x, tape=STOCK_TAPE), rtol=1e-3, atol=1e-5)


@out_of_reach
@pytest.mark.parametrize("inside", [False, True], ids=["alone", "in a called function"])
def test_a_stateless_numpy_function_runs_once(inside):
    runs = []

    def on_the_host(x):
        result = tf.numpy_function(lambda x: runs.append(1) or x, [x], x.dtype, stateful=False)
        return tf.ensure_shape(result, x.shape)

    def network(x):
        seed = (tf.function(on_the_host, autograph=False) if inside else on_the_host)(
            tf.stop_gradient(x)
        )
        for _ in range(4):
            x = tf.sin(x * tf.stop_gradient(seed))
        return x

    function = tf.function(lambda x: [gradient(network, x, tape=RECOMPUTING)], autograph=False)
    function(normal(64, 64))
    assert runs == [1]
