"""Logging the joined batch's loss, weighted by its examples as Keras weighs a batch's."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from mixedgrad._tf import keras_losses
from mixedgrad._tf.distribution import read, write
from mixedgrad._training import replicas
from mixedgrad._training.joining.loss_terms import Joining, Part, Term
from mixedgrad._training.optimizer import part_counts


def sums_of(terms: Sequence[Term], part: Part) -> tf.Tensor:
    """What adds up over the parts: each term's numerator and denominator, then the examples."""
    dtype = tf.float64 if any(term.value.dtype == tf.float64 for term in terms) else tf.float32
    pairs = []
    for term in terms:
        value = tf.cast(term.value, dtype)
        count = tf.cast(1 / replicas.count() if term.divisor is None else term.divisor, dtype)
        pairs += [value * count if term.joining is Joining.MEAN else value, count]
    return tf.stack([*pairs, tf.cast(part.size, dtype)])


def _losses(terms: Sequence[Term], sums: tf.Tensor) -> tf.Tensor:
    """Each term's, times the examples."""
    is_sum = [term.joining is Joining.SUM and term.divisor is None for term in terms]
    divisors = tf.where(is_sum, tf.ones([], sums.dtype), sums[1::2])
    return tf.math.divide_no_nan(sums[:-1:2], divisors) * sums[-1]


def _so_far(model: keras.Model, sums: tf.Tensor) -> tf.Tensor:
    """The sums of this accumulation's earlier parts, if the metrics weren't reset since."""
    held = part_counts.of(model.optimizer)
    if held is None:
        return tf.zeros_like(sums)
    variable, logged = held.get("logs", sums, saved=False), keras_losses.tracker_of(model).count
    goes_on = (part_counts.position(model.optimizer) > 0) & (read(logged) > 0)
    write(variable, (before := tf.where(goes_on, read(variable), 0)) + sums)
    return before


def update(
    model: keras.Model, terms: Sequence[Term], sums: tf.Tensor, *, training: bool
) -> dict[str, tf.Tensor]:
    """`sums` are of all replicas. A later part corrects what the earlier ones have logged."""
    before = _so_far(model, sums) if training else tf.zeros_like(sums)
    changes = (_losses(terms, before + sums) - _losses(terms, before)) / tf.maximum(sums[-1], 1)
    total = tf.reduce_sum(changes * [tf.cast(term.weight, sums.dtype) for term in terms])
    values = [(term.metric, changes[i]) for i, term in enumerate(terms) if term.metric is not None]
    values.append((keras_losses.tracker_of(model), total))
    for metric, value in values:
        metric.update_state(value, sample_weight=sums[-1] / replicas.count())
    return {metric.name: metric.result() for metric, _ in values}
