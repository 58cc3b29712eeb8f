"""The residuals' Jacobian J in float64, and its Gram matrix, within a number of bytes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mixedgrad._jacobians import cache
from mixedgrad._jacobians.by_example import ExampleRows, flat, rows_of
from mixedgrad._jacobians.linearization import Linearization
from mixedgrad._rules import NoForwardModeError
from mixedgrad._training.second_order.trial_points import split
from mixedgrad._vectorize.chunks import even_size, in_chunks

_COPIES = 4  # Of a block at once: itself, its pieces, and the working memory that makes them.


def _all_columns(rows: ExampleRows, width: int, max_bytes: int, weights: Any) -> tf.Tensor:
    if rows.columns == 1:
        return rows.block(0, max_bytes, weights=weights)
    (whole,) = in_chunks(
        lambda column, _: [rows.block(column, max_bytes, weights=weights)[:, None]],
        [(rows.examples, width, tf.float64)],
        rows.columns,
        1,
    )
    return tf.reshape(whole, [-1, width])


def _matrix(linear: Linearization, width: int, max_bytes: int, weights: Any = None) -> tf.Tensor:
    return tf.concat([_all_columns(x, width, max_bytes, weights) for x in rows_of(linear)], 0)


def _summed(term: Callable[[tf.Tensor], tf.Tensor], turns: int, total: tf.Tensor) -> tf.Tensor:
    return tf.while_loop(
        lambda turn, _: turn < turns,
        lambda turn, so_far: (turn + 1, so_far + tf.ensure_shape(term(turn), total.shape)),
        (0, total),
        parallel_iterations=1,
    )[1]


def _chunk(turn: tf.Tensor, size: int, total: int) -> tuple[tf.Tensor, tf.Tensor]:
    """`size` indices, and 0 for those that only fill up the last chunk, else 1."""
    indices = turn * size + tf.range(size)
    return tf.minimum(indices, total - 1), tf.cast(indices < total, tf.float64)


class ImplicitJacobian:
    """Never holds all of J. Its products run the recorded ops forward or backward."""

    def __init__(self, linear: Linearization, max_bytes: int) -> None:
        self._linear, self._max_bytes = linear, max_bytes
        self.height, self.width = shape_of(linear)

    def times(self, vector: tf.Tensor) -> tf.Tensor:
        try:
            tangents = self._linear.push_forward(*split(vector, self._linear.sources))
        except (NoForwardModeError, LookupError) as reason:
            raise ValueError(
                "LevenbergMarquardt needs forward mode for a Jacobian that doesn't fit in "
                f"max_bytes. Received: {reason}. Raise max_bytes, or use LBFGS."
            ) from reason
        return tf.ensure_shape(flat(tangents, self._linear.targets), [self.height])

    def transposed_times(self, vector: tf.Tensor) -> tf.Tensor:
        adjoints = self._linear.pull_back(*split(vector, self._linear.targets))
        return tf.ensure_shape(flat(adjoints, self._linear.sources), [self.width])

    def _of_rows(self, rows: ExampleRows, size: int, turn: tf.Tensor) -> tf.Tensor:
        examples, counts = _chunk(turn // rows.columns, size, rows.examples)
        block = rows.block(turn % rows.columns, self._max_bytes // 2, examples) * counts[:, None]
        return tf.matmul(block, block, transpose_a=True)

    def gram_of_weights(self) -> tf.Tensor:
        """JᵀJ."""
        total = tf.zeros([self.width] * 2, tf.float64)
        for rows in rows_of(self._linear):
            size = even_size(rows.examples, self._max_bytes // (8 * _COPIES * self.width))
            turns = rows.columns * math.ceil(rows.examples / size)
            total = _summed(functools.partial(self._of_rows, rows, size), turns, total)
        return total

    def gram_of_residuals(self, weights: np.ndarray) -> tf.Tensor:
        """JJᵀ, of the columns with these indices."""
        size = even_size(len(weights), self._max_bytes // (8 * _COPIES * self.height))

        def of_columns(turn: tf.Tensor) -> tf.Tensor:
            chosen, counts = _chunk(turn, size, len(weights))
            block = _matrix(self._linear, size, self._max_bytes // 2, tf.gather(weights, chosen))
            return tf.matmul(block * counts, block, transpose_b=True)

        total = tf.zeros([self.height] * 2, tf.float64)
        return _summed(of_columns, math.ceil(len(weights) / size), total)


class StoredJacobian:
    """The same operations on the whole matrix."""

    def __init__(self, linear: Linearization, max_bytes: int) -> None:
        self.height, self.width = shape_of(linear)
        width = self.width

        def compute(linear: Linearization) -> Sequence[tf.Tensor]:
            return [_matrix(linear, width, max_bytes // 2)]

        is_eager, settings = tf.executing_eagerly(), (StoredJacobian, max_bytes)
        (matrix,) = cache.run_traced(compute, settings, linear) if is_eager else compute(linear)
        self._matrix = tf.ensure_shape(matrix, [self.height, width])

    def times(self, vector: tf.Tensor) -> tf.Tensor:
        return tf.linalg.matvec(self._matrix, vector)

    def transposed_times(self, vector: tf.Tensor) -> tf.Tensor:
        return (vector[None] @ self._matrix)[0]

    def gram_of_weights(self) -> tf.Tensor:
        return tf.matmul(self._matrix, self._matrix, transpose_a=True)

    def gram_of_residuals(self, weights: np.ndarray) -> tf.Tensor:
        is_all = len(weights) == self.width
        block = self._matrix if is_all else tf.gather(self._matrix, weights, axis=1)
        return tf.matmul(block, block, transpose_b=True)


Jacobian = ImplicitJacobian | StoredJacobian


def shape_of(linear: Linearization) -> tuple[int, int]:
    height, width = (
        sum(math.prod(leaf.shape) for leaf in leaves) for leaves in (linear.targets, linear.sources)
    )
    return height, width


def jacobian_within(linear: Linearization, max_bytes: int) -> Jacobian:
    fits = 8 * _COPIES * math.prod(shape_of(linear)) <= max_bytes
    return (StoredJacobian if fits else ImplicitJacobian)(linear, max_bytes)
