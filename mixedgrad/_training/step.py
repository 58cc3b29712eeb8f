"""A model's own `train_step`, run on our tape and guarded against bad batches."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._training import journal, missing_gradients, rebinding
from mixedgrad._training.optimizer import LossScaleOptimizer

LOGGED = ("loss_scale", "skipped_steps")
Step = Callable[[Any], Any]


def guarding_optimizers(model: keras.Model) -> list[LossScaleOptimizer]:
    """Those of our optimizers that the model holds as attributes, or in lists or dictionaries."""
    held = [getattr(model, "optimizer", None)]
    for value in vars(model).values():
        if isinstance(value, dict):
            held.extend(value.values())
        else:
            held.extend(value if isinstance(value, list | tuple) else [value])
    return list({id(each): each for each in held if isinstance(each, LossScaleOptimizer)}.values())


def _guarded(
    model: keras.Model, step: Step, data: Any, optimizers: list[LossScaleOptimizer]
) -> Any:
    writes = journal.Journal(covers_updates=len(optimizers) > 1)
    with journal.writing_to(writes):
        logs = step(data)
    writes.undo_if_skipped(model.metrics_variables)
    if not isinstance(logs, dict):
        return logs
    # The step read its metrics before they were restored.
    restored = {name: value for name, value in model.get_metrics_result().items() if name in logs}
    # A GAN also holds the default optimizer of `compile`, which it never uses.
    optimizers = [optimizer for optimizer in optimizers if optimizer.built] or optimizers
    scale = tf.reduce_min([optimizer.dynamic_scale.value for optimizer in optimizers])
    skipped = tf.reduce_max([optimizer.skipped_steps.value for optimizer in optimizers])
    return logs | restored | dict(zip(LOGGED, (scale, tf.cast(skipped, tf.float32)), strict=True))


def on_our_tape(model: keras.Model, step: Step) -> Step:
    def train_step(data: Any) -> Any:
        optimizers = guarding_optimizers(model)
        with rebinding.on_this_thread(), missing_gradients.explained(model):
            return _guarded(model, step, data, optimizers) if optimizers else step(data)

    return train_step


def with_skip_limit(model: keras.Model, train_function: Step) -> Step:
    """Raises after too many skips in a row. It waits for the device only when that can be so."""
    safe_steps = 0

    def checked(iterator: Any) -> Any:
        nonlocal safe_steps
        logs = train_function(iterator)
        safe_steps -= model.steps_per_execution
        if safe_steps <= 0:
            safe_steps = min(map(_skips_left, guarding_optimizers(model)), default=2**62)
        return logs

    return checked


def _skips_left(optimizer: LossScaleOptimizer) -> int:
    if optimizer.max_consecutive_skips is None:
        return 2**62
    skips = int(optimizer.consecutive_skips.numpy())
    if skips >= optimizer.max_consecutive_skips:
        raise FloatingPointError(
            f"Training needs finite steps. Received: {skips} in a row with an inf or NaN, at a "
            f"loss scale of {float(optimizer.dynamic_scale.numpy()):g}. They were skipped, and the "
            "model is as it was after its last good step. Likely causes: inf or NaN in the data or "
            "the labels, activations that overflow half precision (mixedgrad.diagnose names the "
            "layer), a log, root or division at 0 (GradientTape(check_numerics=True) names the "
            "op), or too high a learning rate. max_consecutive_skips=None lifts this limit."
        )
    return optimizer.max_consecutive_skips - skips
