"""One of the two workers in test_replicas.py: `python -m tests.training.worker FOLDER [die]`."""

import json
import os
import pathlib
import signal
import sys

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import keras
import numpy as np
import tensorflow as tf

import mixedgrad as mg
from tests.training.models import attached, batches, dataset, poisoned

CLEAN = batches(3)
# The last example of a batch goes to the second worker alone.
DATA = [*CLEAN[:2], poisoned(CLEAN[0], np.inf), CLEAN[2]]
EPOCHS = 3


def new_model():
    return attached(
        "float32", mg.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.9)), batch_norm=False
    )


def main(folder, dies):
    index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = new_model()

    def maybe_die(epoch, logs):
        if dies and epoch == 1:
            (folder / f"saved{index}").touch()
            if index == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    data = dataset(DATA).unbatch().batch(16).with_options(options)
    callbacks = [
        keras.callbacks.BackupAndRestore(folder / f"backup{index}"),
        keras.callbacks.LambdaCallback(on_epoch_begin=maybe_die),
    ]
    validation = dataset(CLEAN).unbatch().batch(16).with_options(options)
    history = model.fit(
        data,
        epochs=EPOCHS,
        verbose=0,
        shuffle=False,
        callbacks=callbacks,
        validation_data=validation,
    ).history
    np.savez(folder / f"weights{index}.npz", *model.get_weights())
    (folder / f"history{index}.json").write_text(json.dumps(history))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), "die" in sys.argv)
