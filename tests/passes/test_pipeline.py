"""What a pass sees of a step, and when."""

import keras
import pytest
import tensorflow as tf

import mixedgrad as mg
from mixedgrad._passes.pipeline import PassRequest
from mixedgrad._tape import gradient_tape
from mixedgrad._tf import rewiring
from mixedgrad._upstream import upstream
from tests.support import assert_close, gradient, mlp, normal, values


@pytest.fixture
def seen(monkeypatch):
    """Gives each call of `gradient` a pass that notes what it is shown."""
    shown = []
    note = lambda program, gradient: shown.append((list(program.instructions), gradient))
    monkeypatch.setattr(
        gradient_tape, "request_for", lambda record, share: PassRequest(record, [note], share)
    )
    return shown


@pytest.mark.quick
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_in_fit_it_sees_both_passes_the_update_and_the_metrics(seen, dtype, jit_compile):
    model = mg.attach(mlp(5, 7, 3, dtype=dtype))
    model.compile("sgd", "mse", metrics=["categorical_accuracy"], jit_compile=jit_compile)
    model.fit(normal(8, 5), normal(8, 3), batch_size=8, verbose=0)
    ops, backward = seen[0]
    products = [op for op in backward.forward if op.type == "MatMul"]
    assert [(op.layer, op.outputs[0].dims, op.terms) for op in products] == [
        (model.layers[0], (8, 7), [5]),
        (model.layers[1], (8, 3), [7]),
    ]
    by_kernel = next(stage for stage in backward.stages if stage.origin is products[0]).ops[-1]
    accuracy = next(op for op in ops if op.type == "ArgMax")
    assert not any(op.has_effects for op in (*products, by_kernel, accuracy))
    writers = [op for op in ops if op.has_effects and op.variables]
    assert {by_kernel, accuracy} <= upstream(
        writers, lambda op: [x.maker for x in op.inputs]
    ).keys()


def test_outside_a_step_it_runs_at_once(seen):
    tf.function(lambda x: tf.tan(gradient(tf.sin, x)))(normal(3))
    types = {op.type for op in seen[0][0]}
    assert {"Sin", "Cos"} <= types
    assert "Tan" not in types


def test_a_backward_pass_that_a_tape_records_is_changed_before_that_tape_reads_it(seen):
    model = keras.Sequential([keras.Input((5,)), mg.layers.GradientPenalty(mlp(5, 1))])
    mg.attach(model).compile("sgd", "mse")
    model.fit(normal(8, 5), normal(8, 1), verbose=0)
    (inner, _), (_, outer) = seen[:2]
    assert len(inner) <= len(seen[1][0]) - sum(len(stage.ops) for stage in outer.stages)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:activation_memory=.* can't be reached")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_loop_that_is_copied_after_the_update_reads_the_weights_before_it(jit_compile):
    def trained(share):
        keras.utils.set_random_seed(0)
        recurrent = [keras.layers.SimpleRNN(4, return_sequences=True) for _ in range(3)]
        model = keras.Sequential([keras.Input((20, 4)), *recurrent])
        mg.attach(model, activation_memory=share)
        model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=jit_compile)
        model.fit(normal(16, 20, 4), normal(16, 20, 4, seed=1), 8, shuffle=False, verbose=0)
        return values(model.weights)

    with pytest.MonkeyPatch.context() as patch:
        copied, clone = [], rewiring.clone
        patch.setattr(rewiring, "clone", lambda op, *rest: copied.append(op) or clone(op, *rest))
        assert_close(trained(0.5), trained(1), rtol=1e-4, atol=1e-5)
    assert "While" in {op.type for op in copied}
