"""What `stabilize` finds, and what it moves."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import mixedgrad as mg
from tests.stabilize import cases
from tests.stabilize.cases import around, in_policy, names
from tests.support import (
    array,
    assert_close,
    digits,
    gradient,
    normal,
    relative_error,
    values,
    with_int4,
)
from tests.training.models import assert_same, classifier, compiled, state

pytestmark = pytest.mark.core

X, Y = digits(64)
SEEN, UNSEEN = X[:16], X[16:]


def test_attention_with_scores_of_80000_and_40000(run):
    def build():
        query, keys = keras.Input((1, 1)), keras.Input((2, 1))
        attention = layers.Attention(name="attention")
        return keras.Model([query, keys], attention([query, keys], return_attention_scores=True)[1])

    model, x = in_policy("mixed_float16", build), [tf.fill([1, 1, 1], 200.0), [[[400.0], [200.0]]]]
    x[1] = tf.constant(x[1])
    assert np.isnan(array(run(model, x))).all()
    plan = mg.stabilize(model, x)
    assert "MatMul" in plan.reasons[0]
    assert "'attention' overflows float16: it reaches 8e+04" in str(plan)
    assert_close(run(model, x), [[[1, 0]]])


@pytest.mark.parametrize(
    ("x", "problem"), [([300.0, 400.0], "overflows"), ([6e-5, 8e-5], "underflows")]
)
def test_a_norm_whose_squares_leave_the_range(run, kernels, x, problem):
    model, x = around(lambda x: tf.norm(x, axis=1)), tf.constant([x])
    plan = mg.stabilize(model, x)
    assert plan.layers == ["m/f"]
    assert f"Mul in layer 'm/f' {problem}" in str(plan)
    assert model(x).dtype == tf.float16
    assert_close(run(lambda x: gradient(model, x), x), [[0.6, 0.8]], 1e-3)


@pytest.mark.each_once
@pytest.mark.quick
@pytest.mark.parametrize("kind", cases.KINDS)
@pytest.mark.parametrize("policy", ["mixed_float16", "float16"])
def test_only_the_large_branch_and_its_stream_are_moved(kind, policy):
    model, exact = cases.pair(kind, policy)
    weights, config = values(model.variables), model.get_config()
    assert not np.isfinite(array(model(SEEN))).all()
    plan = mg.stabilize(model, SEEN)
    assert names(plan) == cases.MOVED
    assert plan.half_share == pytest.approx(1 - 512 / (64 * 16 + 4 * 512 + 16 * 10))
    assert plan.error < 0.01 < plan.error_before
    assert relative_error(model(UNSEEN), exact(UNSEEN)) < 0.01
    assert_same(values(model.variables), weights)
    assert model.get_config() == config


def test_attention_keeps_its_projections_in_float16_and_its_mask():
    def build():
        tokens = keras.Input((6,), dtype="int32")
        large = keras.initializers.RandomNormal(stddev=300, seed=0)
        x = layers.Embedding(9, 16, large, mask_zero=True)(tokens)
        x = layers.MultiHeadAttention(1, 16, name="attention")(x, x)
        return keras.Model(tokens, layers.GlobalAveragePooling1D()(x))

    model, exact = (in_policy(policy, build) for policy in ("mixed_float16", "float32"))
    exact.set_weights(model.get_weights())
    tokens = np.array([[1, 2, 3, 0, 0, 0], [4, 5, 6, 7, 8, 0]])
    plan = mg.stabilize(model, tokens)
    assert names(plan) == ["attention"]
    assert plan.half_share == pytest.approx(4 * 16 / (4 * 16 + 2 * 6))
    assert relative_error(model(tokens), exact(tokens)) < 0.01


SAFE = {
    "a mask of -1e4": lambda x: ops.softmax(x + ops.cast(x < 0, x.dtype) * -1e4),
    "a mask of -6e4": lambda x: ops.softmax(x - ops.cast(x < 0, x.dtype) * 6e4),
    "a mask of -inf": lambda x: ops.softmax(tf.where(x < 0, tf.constant(-np.inf, x.dtype), x)),
    "a table of -1e9": lambda x: ops.softmax(x + ops.cast(np.float32([-1e9] + [0] * 15), x.dtype)),
    "tiny probabilities": lambda x: ops.softmax(30 * x),
    "a tiny term in a sum": lambda x: x + x * 1e-4 * 1e-4,
    "the log of a mask": lambda x: ops.exp(ops.log(ops.cast(x > 0, x.dtype))),
    "a quarter of the range": lambda x: ops.tanh(x) * 16000,
}


@pytest.mark.parametrize("case", SAFE)
def test_what_does_no_harm_is_left_as_it_is(case):
    plan = mg.stabilize(around(SAFE[case]), normal(4, 16))
    assert (plan.layers, plan.half_share) == ([], 1)
    assert "nothing was moved" in str(plan)


HARMFUL = {
    "is close to": lambda x: ops.tanh(x) * 200 * 200 / 200,
    "too large": lambda x: x / 1e5 * 1e3,
    "too small": lambda x: x * 1e3 * 1e-8 * 1e3,
    "makes an inf or NaN": lambda x: (x - x) / ops.sqrt(x - x + 1e-12),
    "underflows": lambda x: tf.math.l2_normalize(x * [[1], [1], [1], [1e-4]], 1, 1e-20),
}


@pytest.mark.parametrize("problem", HARMFUL)
def test_what_does_harm_is_named_and_cured(problem):
    model, x = around(HARMFUL[problem]), normal(4, 16)
    plan = mg.stabilize(model, x)
    assert plan.layers == ["m/f"]
    assert problem in plan.reasons[0]
    assert_close(model(x), HARMFUL[problem](x), 1e-3)


def test_an_underflow_between_layers_moves_those_on_its_way():
    scale = lambda name, factor: layers.Rescaling(factor, name=name, dtype="mixed_float16")
    before = scale("calm", 1), scale("a", 1e-4), scale("b", 1e-4), scale("c", 1e4)
    model, x = around(lambda x: x * 1e4, "mixed_float16", *before), normal(4, 16)
    assert names(mg.stabilize(model, x)) == ["b", "c", "m"]
    assert relative_error(model(x), x) < 0.002


def test_the_loss_is_checked_with_its_weights():
    class Squares(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight, training):
            errors = ops.square(y_pred - ops.cast(y, y_pred.dtype))
            return ops.mean(ops.cast(errors * ops.cast(sample_weight, errors.dtype), "float32"))

    model = in_policy("mixed_float16", lambda: Squares([layers.Identity()], name="m"))
    x, y = np.full((2, 1), 100.0), np.zeros((2, 1))
    model.compile("sgd")
    model(x)
    assert not mg.stabilize(model, x, y, sample_weight=np.ones((2, 1))).layers
    assert mg.stabilize(model, x, y, sample_weight=np.full((2, 1), 10.0)).layers == ["m"]
    assert model.test_on_batch(x, y, np.full((2, 1), 10.0)) == 1e5


def test_inference_is_checked_too():
    norm = layers.BatchNormalization(dtype="mixed_float16")
    model = in_policy("mixed_float16", lambda: keras.Sequential([norm, cases.RootMeanSquare()]))
    x = normal(8, 4) * 300
    assert relative_error(model(x, training=False), x / tf.norm(x, axis=1, keepdims=True) * 2) > 0.5
    mg.stabilize(model, x)
    assert (
        relative_error(model(x, training=False), x / tf.norm(x, axis=1, keepdims=True) * 2) < 0.01
    )


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float32"])
def test_a_safe_model_keeps_its_state_and_its_traces(policy):
    model = mg.attach(compiled(classifier(policy, dropout=0.5, penalty=mg.layers.JacobianPenalty)))
    model.train_on_batch(X, Y)
    before, step = state(model), model.train_function
    assert not mg.stabilize(model, X, Y).layers
    assert_same(state(model), before)
    assert model.train_function is step


def test_a_second_call_adds_only_what_is_new():
    model, exact = cases.pair()
    mg.stabilize(model, SEEN)
    assert not mg.stabilize(model, SEEN).layers
    added = mg.stabilize(model, SEEN * 1e3)
    assert names(added) == ["calm_norm", "wild_norm"]
    assert relative_error(model(UNSEEN * 1e3), exact(UNSEEN * 1e3)) < 0.01


class Pairs(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index], np.zeros(1)


@pytest.mark.parametrize(
    "as_data",
    [lambda each: tf.data.Dataset.from_tensor_slices(each).repeat(), Pairs, iter],
    ids=["tf.data", "PyDataset", "iterator"],
)
def test_a_later_batch_of_a_dataset_counts(as_data):
    model = around(lambda x: tf.norm(x, axis=1))
    assert mg.stabilize(model, as_data(np.float32([[[3, 4]], [[3, 4]], [[300, 400]]]))).layers


# Keras refuses int8 under float16.
@pytest.mark.parametrize(
    ("mode", "lora"), [pytest.param("int4", True, marks=with_int4), ("float8", False), (None, True)]
)
def test_quantized_weights_and_lora(mode, lora):
    model, exact = cases.pair()
    for each in (model, exact):
        down = each.get_layer("wild").parts["down"][0]
        if mode is not None:
            down.quantize(mode)
        if lora:
            down.enable_lora(2, b_initializer=keras.initializers.Constant(1e3))
        if mode == "float8":  # As training would have set it.
            down.kernel_scale.assign(256)
    exact.set_weights(model.get_weights())
    assert names(mg.stabilize(model, SEEN)) == cases.MOVED
    assert model.get_layer("wild").parts["down"][0].quantization_mode == mode
    assert relative_error(model(UNSEEN), exact(UNSEEN)) < 0.02


def test_a_layer_that_cant_run_in_float32_is_left_out():
    offset = tf.ones([], "float16")
    fixed = layers.Lambda(lambda x: x + offset, dtype="mixed_float16")
    model, x = (
        around(lambda x: tf.norm(x, axis=1), "mixed_float16", fixed),
        np.float32([[299, 399]]),
    )
    assert mg.stabilize(model, x).layers == ["m/f"]
    assert array(model(x)) == 500


def test_a_result_that_was_float32_stays_so():
    model = around(lambda x: (x * x / x, tf.cast(x, "float32")))
    mg.stabilize(model, np.float32([[300]]))
    assert [each.dtype for each in model(np.float32([[300]]))] == [tf.float16, tf.float32]


def test_a_recurrent_state_that_grows(run):
    def build():
        growing = {"recurrent_initializer": keras.initializers.Identity(2), "name": "rnn"}
        stack = [layers.SimpleRNN(4, None, **growing), cases.RootMeanSquare()]
        return keras.Sequential([keras.Input((20, 2)), *stack])

    model, exact = (in_policy(policy, build) for policy in ("mixed_float16", "float32"))
    mg.stabilize(model, normal(3, 20, 2))
    x = normal(3, 20, 2, seed=1)
    assert relative_error(run(model, x), exact(x)) < 0.01


class TestWhatCantBeRepaired:
    def refused(self, model, x, message):
        with pytest.raises(ValueError, match=message):
            mg.stabilize(model, x)
        assert {layer.compute_dtype for layer in model.layers} == {"float16"}

    def test_bad_data(self):
        x = np.where(np.arange(64) == 9, np.nan, SEEN)
        self.refused(cases.pair()[0], x, "unchanged.*data or the weights are at fault: x holds")

    def test_bad_weights(self):
        model = cases.pair()[0]
        model.get_layer("logits").bias.assign(np.full(10, np.inf))
        self.refused(model, SEEN, "at fault: the weight net/logits/bias holds inf")

    def test_a_division_by_zero(self):
        self.refused(around(lambda x: x / x), np.zeros((1, 2)), "float32 too.*division at 0")

    def test_a_layer_with_float16_written_into_it(self):
        model = around(lambda x: tf.square(tf.cast(x, "float16")))
        self.refused(model, np.float32([[300]]), "Square in layer 'm/f'.*self.compute_dtype")

    def test_bad_arguments(self):
        model, data = around(tf.square), tf.data.Dataset.from_tensors(SEEN)
        self.refused(model, data.take(0), "Received: an empty one")
        self.refused(model, SEEN[:0], "needs examples")
        with pytest.raises(ValueError, match="own targets"):
            mg.stabilize(model, data, Y)
        with pytest.raises(ValueError, match="needs a built Keras model"):
            mg.stabilize(keras.Sequential([layers.Dense(1)]), SEEN)


@pytest.mark.parametrize("seed", range(8))
def test_random_chains_of_scales(seed):
    """Each stage multiplies by a power of ten, and a norm undoes that, all within float32."""

    def build():
        random, stack = np.random.default_rng(seed), [keras.Input((8,))]
        for _ in range(3):
            for power in random.integers(-3, 5, 2):
                stack += [layers.Dense(8, None, False, keras.initializers.Orthogonal(10.0**power))]
            stack += [layers.Lambda(lambda x: x / tf.norm(x, axis=1, keepdims=True))]
        return keras.Sequential(stack)

    model, exact = (in_policy(policy, build) for policy in ("mixed_float16", "float32"))
    mg.stabilize(model, normal(16, 8))
    unseen = normal(16, 8, seed=1) * 1.5
    assert relative_error(model(unseen), exact(unseen)) < 0.03
