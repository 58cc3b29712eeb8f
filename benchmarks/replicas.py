"""Each worker's optimizer state, and the bytes that it sends in a step, sharded or not."""

import json
import os
import pathlib
import socket
import subprocess
import sys

import keras
import numpy as np
import psutil
import tensorflow as tf

import mixedgrad as mg
from benchmarks import models
from benchmarks.timing import print_table

VOCABULARY, WIDTH, LENGTH, STEPS = 8191, 128, 16, 5


def _measured(strategy: tf.distribute.Strategy, *, shard_state: bool) -> list[float]:
    """For each parameter: this worker's bytes of state, and those that a worker sends in a step."""
    with strategy.scope():
        model = models.built(lambda: models.language_model(VOCABULARY, WIDTH, 2, LENGTH), "float16")
        optimizer = mg.LossScaleOptimizer(keras.optimizers.Adam(), 1, shard_state=shard_state)
        mg.attach(model).compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True))
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(4 * (STEPS + 2), LENGTH + 1))
    sent = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: sent.append(
            psutil.net_io_counters(True)["lo"].bytes_sent
        )
    )
    model.fit(tokens[:, :-1], tokens[:, 1:], 4, verbose=0, shuffle=False, callbacks=[note])
    held = sum(each.numpy().nbytes for each in optimizer.variables)
    each_step = (sent[-1] - sent[1]) / STEPS / strategy.num_replicas_in_sync
    return [held / model.count_params(), each_step / model.count_params()]


def _row(count: int) -> list[str]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    cluster = {"worker": [f"localhost:{each.getsockname()[1]}" for each in sockets]}
    for each in sockets:
        each.close()
    tasks = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(count))
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.replicas"],
            env=os.environ | {"TF_CONFIG": json.dumps(task)},
            stdout=subprocess.PIPE,
        )
        for task in tasks
    ]
    try:
        figures = np.max([json.loads(each.communicate(timeout=600)[0]) for each in workers], 0)
    finally:
        for each in workers:
            each.kill()
    return [str(count), *(f"{each:.2f}" for each in figures.T.ravel())]


def main(out: pathlib.Path) -> None:
    print_table(
        "Bytes for each parameter of a float16 transformer with Adam, on local worker processes",
        ["Workers", "State", "State, sharded", "Sent in a step", "Sent, sharded"],
        [_row(count) for count in (1, 2, 4)],
    )


if __name__ == "__main__":
    workers = tf.distribute.MultiWorkerMirroredStrategy()
    print(json.dumps([_measured(workers, shard_state=each) for each in (False, True)]))
