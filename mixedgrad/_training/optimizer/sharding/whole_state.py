"""Sharded variables as the whole ones that are saved, which suit any number of replicas."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._tf import keras_internals
from mixedgrad._training.optimizer.sharding.shards import Division, Shards

REFUSAL = (
    "{} can't hold sharded state: it would take one replica's share for all. Received: an "
    "optimizer with shard_state=True. Use mixedgrad.save_state, save_weights or BackupAndRestore."
)


class WholeVariable:
    """To read it, every worker has to."""

    def __init__(self, shards: Shards, variable: keras.Variable, division: Division) -> None:
        self._shards, self._division = shards, division
        stored = keras_internals.stored_value(variable)
        self._shares = shards.strategy.experimental_local_results(stored)
        self.shape, self.dtype = division.shape, variable.dtype

    def _of_all_workers(self) -> tf.Tensor:
        strategy, length, shares = self._shards.strategy, self._division.chunk, iter(self._shares)
        chunks = strategy.experimental_distribute_values_from_function(
            lambda _: _chunk_of(next(shares), length)
        )
        kind = length, self.dtype
        return self._shards.run_between_steps(kind, lambda x: strategy.gather(x, 0), chunks)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        division, shares = self._division, [each.numpy() for each in self._shares]
        if len(shares) == division.replicas or not division.chunk:
            chunks = np.stack(shares)[:, : division.chunk]
        else:
            chunks = self._of_all_workers()
        with tf.device("CPU:0"):
            return np.asarray(division.joined(chunks, shares[0]), dtype)

    def assign(self, value: np.ndarray) -> None:
        for local, share in enumerate(self._shares):
            with tf.device("CPU:0"):
                own = self._division.share(value, local)
            share.assign(own)


def _chunk_of(share: tf.Variable, length: int) -> tf.Tensor:
    with tf.device(share.device):
        return share[:length]


def whole(shards: Shards | None, variables: list[keras.Variable]) -> list[Any]:
    if shards is None:
        return variables
    pairs = zip(variables, map(shards.division_of, variables), strict=True)
    return [each if by is None else WholeVariable(shards, each, by) for each, by in pairs]


class CheckpointRefusal(tf.__internal__.tracking.Trackable):
    """As an attribute of the optimizer, it stops `tf.train.Checkpoint` before that writes."""

    def _serialize_to_tensors(self) -> Any:
        raise ValueError(REFUSAL.format("tf.train.Checkpoint"))
