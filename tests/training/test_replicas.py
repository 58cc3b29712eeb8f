import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close, values
from tests.training import worker
from tests.training.models import (
    assert_same,
    attached,
    batches,
    classifier,
    dataset,
    fit,
    poisoned,
    state,
)


@pytest.fixture(scope="module")  # A second strategy would reuse the first one's collective keys.
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def exact_penalty(layer):
    return mg.layers.JacobianPenalty(layer, 0.1, projections=None, name="penalty")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 2},
        {"global_clipnorm": 0.1, "weight_decay": 0.1},
        {"use_ema": True, "ema_overwrite_frequency": 2},
    ],
    ids=str,
)
def test_mirrored_fit_gives_one_devices_weights_and_logs(strategy, options):
    def train(scope):
        with scope:
            optimizer = mg.LossScaleOptimizer(keras.optimizers.Adam(0.01, **options))
            model = attached("float32", optimizer, batch_norm=False, penalty=exact_penalty)
        return fit(model, batches(4)), model.get_weights()

    assert_close(train(strategy.scope()), train(contextlib.nullcontext()), rtol=1e-4, atol=1e-5)


def test_a_mirrored_custom_loop_gives_one_devices_weights(strategy, run_without_xla):
    def train(strategy):
        with strategy.scope():
            model = classifier(batch_norm=False)
            optimizer = mg.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.9))
            optimizer.build(model.trainable_weights)

        def step(x, y):
            with mg.GradientTape() as tape:
                losses = keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True)
                losses += mg.penalties.gradient_norm(model, x)
                loss = optimizer.scale_loss(tf.nn.compute_average_loss(losses))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        for batch in strategy.experimental_distribute_dataset(dataset(batches(2))):
            run_without_xla(lambda batch: strategy.run(step, batch), batch)
        return model.get_weights()

    assert_close(train(strategy), train(tf.distribute.get_strategy()), rtol=1e-4)


def test_one_replicas_inf_makes_both_skip_and_halves_the_scale_once(strategy, run_without_xla):
    with strategy.scope():
        w, optimizer = keras.Variable(1.0), mg.LossScaleOptimizer(keras.optimizers.SGD(1.0))
        optimizer.build([w])

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.scale_loss(1.0)
        optimizer.apply([tf.gather([1.0, np.inf], replica)], [w])

    run_without_xla(lambda: strategy.run(step))
    assert values(w.value.values) == [1, 1]
    assert values(optimizer.dynamic_scale.value.values) == [2**14] * 2


@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
def test_a_mirrored_skip_leaves_no_trace(strategy, policy):
    def train(pairs):
        with strategy.scope():
            model = attached(policy, dropout=0.25, penalty=mg.layers.JacobianPenalty)
        fit(model, pairs)
        return state(model)

    clean = batches(2)
    assert_same(train([clean[0], poisoned(clean[0], np.inf), clean[1]]), train(clean))


def start_workers(folder, *arguments):
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"localhost:{each.getsockname()[1]}" for each in (first, second)]}
    return [
        subprocess.Popen(
            [sys.executable, "-m", worker.__name__, folder, *arguments],
            env=os.environ
            | {
                "TF_CONFIG": json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": index}}
                )
            },
            cwd=pathlib.Path(__file__).parents[2],
        )
        for index in range(2)
    ]


@contextlib.contextmanager
def workers(folder, *arguments):
    processes = start_workers(folder, *arguments)
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_two_workers_skip_together_and_resume_after_one_is_killed(tmp_path):
    with workers(tmp_path, "die") as (_, victim):
        assert victim.wait(240) == -9
        deadline = time.monotonic() + 60
        while not (tmp_path / "saved0").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
    with workers(tmp_path) as processes:
        assert [process.wait(240) for process in processes] == [0, 0]
    reference = worker.new_model()
    expected = fit(
        reference, worker.DATA, epochs=worker.EPOCHS, validation_data=dataset(worker.CLEAN)
    )
    assert expected["skipped_steps"] == [1, 2, 3]
    for index in range(2):
        weights = list(np.load(tmp_path / f"weights{index}.npz").values())
        assert_close(weights, reference.get_weights(), rtol=1e-4, atol=1e-5)
        history = json.loads((tmp_path / f"history{index}.json").read_text())
        assert_close(history, {name: each[1:] for name, each in expected.items()}, rtol=1e-4)
