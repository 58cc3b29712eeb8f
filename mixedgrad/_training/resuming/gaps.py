"""What a run lacks if it is resumed from a file of stock Keras's, or of the first release."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._tf import adapters, keras_internals, keras_layers
from mixedgrad._training.joining import joined_step
from mixedgrad._training.optimizer import part_counts, wrapping
from mixedgrad._training.optimizer.loss_scale import waiting_for_build
from mixedgrad._training.resuming import inventory, settings

_REMEDY = "A file that an attached model saves now holds all of that."
_NOISE = ("rate", "dropout", "recurrent_dropout", "stddev", "factor")
# What is known of a model's state: nothing yet, that it was loaded again, or that it is whole.
_KNOWN, _RELOADED, _WHOLE = "_mixedgrad_state_is", "reloaded", "whole"


def note_whole(model: keras.Model) -> None:
    keras_internals.set_untracked(model, _KNOWN, _WHOLE)


def note_possible_load(model: keras.Model) -> None:
    if _KNOWN in vars(model):
        keras_internals.set_untracked(model, _KNOWN, _RELOADED)


def has_stepped(optimizer: keras.optimizers.Optimizer) -> bool:
    waiting = waiting_for_build(optimizer)
    counts = (
        waiting.inner[:1]
        if waiting
        else [keras_internals.raw_iterations(settings.innermost(optimizer))]
    )
    return any(np.asarray(count) > 0 for count in counts)


def _is_zero(variable: Any) -> bool:
    return not tf.reduce_any(tf.convert_to_tensor(variable) != 0)


def _revive_adapters(layers: list[keras.Layer]) -> bool:
    """Loading a file without adapters zeroes A and B, and then neither gets a gradient.

    With B at zero, a new A changes no prediction. Returns whether any was needed.
    """
    pairs = [inventory.adapters_of(each) for each in layers if adapters.has_lora(each)]
    dead = [pair[0] for pair in pairs if pair and all(map(_is_zero, pair))]
    for seed, factor in enumerate(dead):  # Seeded, since all workers must agree.
        factor.assign(keras.initializers.HeUniform(seed)(factor.shape))
    return bool(dead)


def _draws_start_over(layers: list[keras.Layer]) -> bool:
    """A generator's state is its seed and the number of its draws."""
    noisy = (layer for layer in layers if any(vars(layer).get(name) for name in _NOISE))
    seeds = [seed for layer in noisy for seed in keras_layers.own_variables(layer)[2]]
    return bool(seeds) and all(seed.numpy()[1] == 0 for seed in seeds)


def _gaps(model: keras.Model, *, is_new: bool) -> Iterator[str]:
    layers = list(keras_internals.all_layers(model))
    stepped = is_new and any(map(has_stepped, wrapping.optimizers_within(model)))
    if _revive_adapters(layers) and stepped:
        yield "Its LoRA adapters were merged into the kernels, so it goes on with new ones."
    if joined_step.is_for_training(model) and part_counts.are_lost(model.optimizer):
        yield (
            "It is in the middle of an accumulation whose counts of examples weren't loaded, so "
            "for one update the earlier parts are taken to be like the next."
        )
    if stepped and _draws_start_over(layers):
        yield "Dropout and other random layers start their draws over: their seeds weren't loaded."


def look_before_a_step(model: keras.Model) -> None:
    """Only before the model's first step, or the first since it may have been loaded again."""
    known = vars(model).get(_KNOWN)
    if known != _WHOLE and tf.executing_eagerly():
        note_whole(model)
        if gaps := " ".join(_gaps(model, is_new=known is None)):
            warnings.warn(
                f"This run doesn't go on as the saved one would have. {gaps} {_REMEDY}",
                stacklevel=2,
            )
