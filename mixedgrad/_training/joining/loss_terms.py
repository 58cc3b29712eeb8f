"""A model's loss as a list of terms, each with the number of things that it is a mean of."""

import enum
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from mixedgrad import _padding
from mixedgrad._dtypes import widen
from mixedgrad._tf import keras_internals, keras_losses
from mixedgrad._tf.runtime import converted, key_of

_SUMS_OVER_EXAMPLES = keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2
_EXAMPLES = "examples"


class Joining(enum.Enum):
    """How the joined batch's value follows from those of its parts."""

    MEAN = enum.auto()
    SUM = enum.auto()
    SAME = enum.auto()  # A regularizer of a weight, which every part has.
    UNKNOWN = enum.auto()  # As in stock Keras: the mean over the parts.


class Term(NamedTuple):
    """One part's value of one loss.

    Attributes:
        value: For `SAME` and `UNKNOWN`, this replica's share of it.
        divisor: The count that a mean divides by. A sum that has one is logged as a mean.
        unit: Means of one unit have counts in the same proportion in every batch.
        metric: The metric that logs it without its `weight`, if the model has several losses.
    """

    joining: Joining
    value: tf.Tensor
    divisor: tf.Tensor | None = None
    unit: Hashable = None
    weight: Any = 1.0
    metric: keras.metrics.Mean | None = None


class Part(NamedTuple):
    """What is known of the examples in one part of a batch."""

    first_input: tf.Tensor
    have_one_shape: bool

    @property
    def size(self) -> tf.Tensor:
        return tf.cast(tf.shape(self.first_input)[0], tf.float32)

    def counts_examples(self, values: tf.Tensor) -> bool:
        """Whether every example has the same number of these values, in any batch."""
        has_rows = values.shape[0] == self.first_input.shape[0]
        return has_rows and (self.have_one_shape or values.shape.rank == 1)


def part_of(model: keras.Model, x: Any) -> Part:
    declared = getattr(model, "inputs", None) or ()
    is_fixed = bool(declared) and all(None not in each.shape[1:] for each in declared)
    return Part(next(each for each in keras.tree.flatten(x) if each is not None), is_fixed)


def _unit(values: tf.Tensor, mask: Any, weights: Any, part: Part) -> Hashable:
    """`weights` are those that the count is a sum of."""
    deciding = [each for each in (mask, weights) if each is not None]
    if not deciding and part.counts_examples(values):
        return _EXAMPLES
    if deciding and all(each.shape.rank == values.shape.rank for each in deciding):
        return tuple(key_of(each) if tf.is_tensor(each) else id(each) for each in deciding)
    return object()


def _of_an_output(call: keras_losses.LossCall, part: Part) -> Term:
    loss, weights = call.loss, call.sample_weight
    if type(loss).__call__ is not keras.losses.Loss.__call__:
        return Term(Joining.UNKNOWN, converted(loss)(call.y_true, call.y_pred, weights))
    values, mask = keras_losses.unreduced(call)
    reduced = functools.partial(keras_losses.reduced, mask=mask, dtype=loss.dtype)
    if not getattr(values, "shape", tf.TensorShape([])).rank or not isinstance(values, tf.Tensor):
        return Term(Joining.UNKNOWN, reduced(values, weights, reduction=loss.reduction))
    total = tf.reduce_sum(widen(reduced(values, weights, reduction="none")))
    if loss.reduction == "sum":
        return Term(Joining.SUM, total)
    is_unreduced = loss.reduction in (None, "none")
    counted = weights if loss.reduction == "mean_with_sample_weight" else None
    if loss.reduction == "mean_with_sample_weight" and not (mask is None and weights is None):
        count = keras_losses.masked_weights(weights, mask, loss.dtype)
    else:
        ones = [None if each is None else tf.ones_like(each) for each in (values, weights)]
        count = reduced(*ones, reduction="none", mask=None if is_unreduced else mask)
    count = tf.stop_gradient(tf.reduce_sum(widen(count)))
    if is_unreduced:
        return Term(Joining.SUM, total, count)
    mean = tf.math.divide_no_nan(total, count)
    return Term(Joining.MEAN, mean, count, _unit(values, mask, counted, part))


def _of_a_layer(model: keras.Model, layer: keras.Layer, part: Part) -> Iterator[Term]:
    is_keras_own = type(layer).__module__.startswith("keras.")
    is_activity = is_keras_own and type(layer.activity_regularizer) in _SUMS_OVER_EXAMPLES
    for loss in keras_losses.own_losses(layer):
        if _padding.is_mean_over_examples(loss):
            real = _padding.real_examples(loss)
            count = part.size if real is None else tf.reduce_sum(tf.cast(real, tf.float32))
            yield Term(Joining.MEAN, loss, count, _EXAMPLES if real is None else object())
        elif is_activity and keras_losses.activity_is_a_mean():
            yield Term(Joining.MEAN, widen(loss), part.size, _EXAMPLES)
        elif is_activity:
            yield Term(Joining.SUM, widen(loss))
        else:
            yield Term(Joining.UNKNOWN, keras_losses.replicas_share(model, loss))


def terms_of(model: keras.Model, part: Part, y: Any, y_pred: Any, sample_weight: Any) -> list[Term]:
    """What Keras's `compute_loss` adds up, after the model was called on `part`."""
    terms = [
        _of_an_output(call, part)._replace(weight=call.weight, metric=call.metric)
        for call in keras_losses.calls_of(model, y, y_pred, sample_weight)
    ]
    for layer in keras_internals.all_layers(model):
        terms += _of_a_layer(model, layer, part)
    if shares := [keras_losses.replicas_share(model, x) for x in keras_losses.of_weights(model)]:
        terms.append(Term(Joining.SAME, sum(tf.cast(x, shares[0].dtype) for x in shares)))
    if not terms:
        raise ValueError("No loss to compute. Provide a `loss` argument in `compile()`.")
    return [_zero_if_empty(term, part) for term in terms]


def _zero_if_empty(term: Term, part: Part) -> Term:
    """A replica's part of a short batch may have no example, and a mean of none is NaN."""
    if term.joining is not Joining.UNKNOWN:
        return term
    return term._replace(value=tf.where(part.size > 0, tf.reduce_sum(term.value), 0))
