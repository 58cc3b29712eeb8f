"""Weighing each part's gradient by its share of the joined batch.

A part is differentiated before the later ones' counts are known. So losses that count different
things need a gradient each, and an accumulator each.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._tf.distribution import read, write
from mixedgrad._training import replicas
from mixedgrad._training.gradients import is_overwritten
from mixedgrad._training.joining.loss_terms import Joining, Term
from mixedgrad._training.optimizer import part_counts


class Group(NamedTuple):
    """Losses that are weighed alike: by the count `divisor`, or if there is none, already."""

    loss: tf.Tensor
    divisor: tf.Tensor | None


class Share(NamedTuple):
    """A group's accumulated gradient is multiplied by `carry`, and this part's by `weight`."""

    weight: Any
    carry: Any = 1.0


def groups_of(terms: Sequence[Term], steps: int) -> list[Group]:
    """`steps` is the number of parts that the optimizer divides by.

    A mean is divided by the number of replicas, as in stock Keras. So its cotangents are of the
    joined batch's size, which is what a loss scale and float8's scales are fitted to.
    """
    by_unit: dict[Hashable, list[Term]] = {}
    for term in sorted(terms, key=lambda term: term.joining is not Joining.MEAN):
        by_unit.setdefault(term.unit, []).append(term)
    if len(by_unit) > 1 and all(term.joining is Joining.SAME for term in by_unit.get(None, ())):
        # Any weights that add up to 1 will do for these, so they need no gradient of their own.
        next(iter(by_unit.values())).extend(by_unit.pop(None, ()))
    dtype = tf.float64 if any(term.value.dtype == tf.float64 for term in terms) else tf.float32

    def scaled(term: Term) -> tf.Tensor:
        factor = {Joining.SUM: steps, Joining.MEAN: 1 / replicas.count()}.get(term.joining, 1)
        return tf.cast(term.value, dtype) * tf.cast(term.weight, dtype) * factor

    return [
        Group(
            tf.add_n(list(map(scaled, own))),
            None if unit is None else tf.cast(own[0].divisor, dtype),
        )
        for unit, own in by_unit.items()
    ]


def _ratio(some: tf.Tensor, whole: tf.Tensor, otherwise: Any) -> tf.Tensor:
    """With nothing to count, the parts are weighed alike, which keeps the regularizers."""
    return tf.where(whole == 0, tf.cast(otherwise, some.dtype), tf.math.divide_no_nan(some, whole))


def of_replicas(counts: Sequence[Any], totals: Sequence[Any]) -> list[Share]:
    """For a batch that is split over replicas alone."""
    return [
        Share(1.0 if count is None else _ratio(count * replicas.count(), total, 1))
        for count, total in zip(counts, totals, strict=True)
    ]


def of_steps(
    optimizer: keras.optimizers.Optimizer, counts: Sequence[Any], totals: Sequence[Any]
) -> list[Share]:
    """For an accumulation, to whose counts it adds this part's."""
    held, position = part_counts.of(optimizer), part_counts.position(optimizer)
    assert held is not None
    taken = part_counts.steps_taken(optimizer)
    counted, shares = held.get("iterations", taken), []
    is_known = (read(counted) == taken) & (position > 0)
    write(counted, taken + 1)
    for index, (count, total) in enumerate(zip(counts, totals, strict=True)):
        if count is None:
            shares.append(Share(1.0))
            continue
        so_far, earlier = held.get(f"count_{index}", count), tf.cast(position, count.dtype)
        # A file from stock Keras has no counts, and its parts are taken to be like this one.
        before = tf.where(is_known, read(so_far), earlier * total)
        write(so_far, after := before + total)
        weight = _ratio((earlier + 1) * count * replicas.count(), after, 1)
        shares.append(Share(weight, _ratio((earlier + 1) * before, earlier * after, 1)))
    return shares


def _times(gradient: Any, factor: Any) -> Any:
    if gradient is None or isinstance(factor, float):
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        values = _times(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return (gradient := widen(gradient)) * tf.cast(factor, gradient.dtype)


def _total(gradients: Sequence[Any]) -> Any:
    given = [each for each in gradients if each is not None]
    if len(given) < 2:
        return next(iter(given), None)
    if all(isinstance(each, tf.IndexedSlices) for each in given):
        values = tf.concat([widen(each.values) for each in given], 0)
        indices = tf.concat([each.indices for each in given], 0)
        return tf.IndexedSlices(values, indices, given[0].dense_shape)
    return tf.add_n([widen(tf.convert_to_tensor(each)) for each in given])


def weighed(
    by_group: Sequence[Sequence[Any]], shares: Sequence[Share], variables: Sequence[Any]
) -> list[Any]:
    """One gradient for each variable."""
    results = []
    for variable, *gradients in zip(variables, *by_group, strict=True):
        given = [each for each in gradients if each is not None]
        if is_overwritten(variable) and given:  # float8's scales.
            results.append(functools.reduce(tf.maximum, given))
        else:
            results.append(_total([*map(_times, gradients, (each.weight for each in shares))]))
    return results


def with_later_groups(
    optimizer: keras.optimizers.Optimizer,
    gradients: Sequence[Any],
    by_group: Sequence[Sequence[Any]],
    shares: Sequence[Share],
    variables: Sequence[Any],
) -> list[Any]:
    """The accumulators get the first group's carry. This makes up for the others' being another."""
    held, results = part_counts.of(optimizer), list(gradients)
    assert held is not None
    scale, goes_on = optimizer.scale_loss(tf.ones([])), part_counts.position(optimizer) > 0
    for group, (own, share) in list(enumerate(zip(by_group, shares, strict=True)))[1:]:
        used = [i for i, g in enumerate(own) if g is not None and not is_overwritten(variables[i])]
        local = [_times(widen(tf.convert_to_tensor(own[i])), share.weight / scale) for i in used]
        for index, new in zip(used, replicas.summed(local), strict=True):
            so_far = held.get(
                f"sum_{group}_{index}", tf.TensorSpec(variables[index].shape, new.dtype)
            )
            before = tf.where(goes_on, read(so_far), 0)
            write(so_far, _times(before, share.carry) + new)
            gap = tf.cast(share.carry - shares[0].carry, tf.float32) * scale / replicas.count()
            results[index] = _total([results[index], _times(before, gap)])
    return results
