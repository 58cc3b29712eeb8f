"""Keras's own `train_step`, for an optimizer that searches."""

from typing import Any

import keras
import tensorflow as tf

from mixedgrad._tf import keras_internals, keras_losses
from mixedgrad._training.optimizer import wrapping
from mixedgrad._training.second_order import residuals
from mixedgrad._training.second_order.levenberg_marquardt import LevenbergMarquardt
from mixedgrad._training.second_order.searching import SearchingOptimizer, require_full_precision


def optimizers_of(model: keras.Model) -> list[SearchingOptimizer]:
    """Keras wraps an optimizer under `mixed_float16`."""
    held = (getattr(each, "inner_optimizer", each) for each in wrapping.optimizers_within(model))
    return [each for each in held if isinstance(each, SearchingOptimizer)]


def is_for(model: keras.Model) -> bool:
    """Raises if the model has such an optimizer, and can't be trained by it."""
    optimizer = getattr(model, "optimizer", None)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(inner, SearchingOptimizer):
        return False
    require_full_precision(type(inner).__name__, wrapping.half_dtypes(model))
    if inner is not optimizer:
        raise ValueError(
            f"{type(inner).__name__} needs no loss scale, and skips bad batches by itself. "
            f"Received: one inside a {type(optimizer).__name__}. Compile with it alone."
        )
    return wrapping.has_standard_step(model)


def needs_shapes(model: keras.Model) -> bool:
    return any(isinstance(each, LevenbergMarquardt) for each in optimizers_of(model))


def train_step(model: keras.Model, data: Any) -> dict[str, Any]:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    optimizer, logs = model.optimizer, {}
    if not all(layer.built for layer in keras_internals.all_layers(model)):
        keras_internals.build_from_batch(model, data)  # A step lists its weights before any call.

    def loss(*, is_real: bool) -> tf.Tensor:
        y_pred = keras_internals.call_in_mode(model, x, training=True)
        value = keras_losses.training_loss(model, x, y, y_pred, weights)
        if is_real:
            measure(y_pred, value)
        return tf.reduce_sum(value)

    def squares(*, is_real: bool) -> list[tf.Tensor]:
        with residuals.noting_activities(model) as activities:
            y_pred = keras_internals.call_in_mode(model, x, training=True)
        found = residuals.of_outputs(model, y, y_pred, weights)
        if is_real:
            measure(y_pred, keras_losses.training_loss(model, x, y, y_pred, weights))
        return [*found, *activities]

    def measure(y_pred: Any, value: tf.Tensor) -> None:
        first = next(each for each in keras.tree.flatten(x) if each is not None)
        keras_losses.tracker_of(model).update_state(value, sample_weight=tf.shape(first)[0])
        logs.update(model.compute_metrics(x, y, y_pred, sample_weight=weights))

    takes_squares = isinstance(optimizer, LevenbergMarquardt)
    function, extra = (squares, [residuals.l2_coefficients(model)]) if takes_squares else (loss, [])
    calls = (lambda: function(is_real=True)), (lambda: function(is_real=False))
    optimizer._step(*calls, model.trainable_weights, *extra)
    return logs
