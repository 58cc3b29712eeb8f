"""Telling the user what a resumed run lacks, by whichever route it was loaded."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._tf import keras_internals, keras_layers
from mixedgrad._training.joining import joined_step
from mixedgrad._training.optimizer import part_counts, wrapping
from mixedgrad._training.optimizer.loss_scale import waiting_for_build
from mixedgrad._training.resuming.inventory import has_lora

REMEDY = "To resume exactly, use mixedgrad.save_state and mixedgrad.load_state."
_NOISE = ("rate", "dropout", "recurrent_dropout", "stddev", "factor")
# What is known of a model's state: nothing yet, that it was loaded again, or that it is whole.
_KNOWN, _RELOADED, _WHOLE = "_mixedgrad_state_is", "reloaded", "whole"


def note_whole(model: keras.Model) -> None:
    keras_internals.set_untracked(model, _KNOWN, _WHOLE)


def note_possible_load(model: keras.Model) -> None:
    if _KNOWN in vars(model):
        keras_internals.set_untracked(model, _KNOWN, _RELOADED)


def _innermost(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def has_stepped(optimizer: keras.optimizers.Optimizer) -> bool:
    waiting = waiting_for_build(optimizer)
    counts = (
        waiting.inner[:1] if waiting else [keras_internals.raw_iterations(_innermost(optimizer))]
    )
    return any(np.asarray(count) > 0 for count in counts)


def _is_zero(variable: Any) -> bool:
    return not tf.reduce_any(tf.convert_to_tensor(variable) != 0)


def _has_lost_adapters(layer: keras.Layer) -> bool:
    factors = [each for each in layer.trainable_weights if each.name.startswith("lora_")]
    return bool(factors) and all(map(_is_zero, factors))


def _has_lost_slots(optimizer: keras.optimizers.Optimizer) -> bool:
    slots = [each for each in _innermost(optimizer).variables if len(each.shape)]
    return bool(slots) and all(map(_is_zero, slots))


def _draws_start_over(layers: list[keras.Layer]) -> bool:
    """A generator's state is its seed and the number of its draws."""
    noisy = (layer for layer in layers if any(vars(layer).get(name) for name in _NOISE))
    seeds = [seed for layer in noisy for seed in keras_layers.own_variables(layer)[2]]
    return bool(seeds) and all(seed.numpy()[1] == 0 for seed in seeds)


def _gaps(model: keras.Model, *, is_new: bool) -> Iterator[str]:
    layers = list(keras_internals.all_layers(model))
    if any(map(_has_lost_adapters, filter(has_lora, layers))):
        yield (
            "Both factors of a LoRA layer are zero, so it can't learn: Keras's files merge the "
            "adapters into the kernels, and loading them zeroes the adapters."
        )
    if joined_step.is_for_training(model) and part_counts.are_lost(model.optimizer):
        yield (
            "It is in the middle of an accumulation whose counts of examples weren't loaded, so "
            "for one update the earlier parts are taken to be like the next."
        )
    stepped = list(filter(has_stepped, wrapping.optimizers_within(model))) if is_new else []
    if any(map(_has_lost_slots, stepped)):
        yield "The optimizer has its step count, but its slots are zero: they weren't loaded."
    if stepped and _draws_start_over(layers):
        yield "Dropout and other random layers start their draws over: their seeds weren't loaded."


def look_before_a_step(model: keras.Model) -> None:
    """Only before the model's first step, or the first since it may have been loaded again."""
    known = vars(model).get(_KNOWN)
    if known != _WHOLE and tf.executing_eagerly():
        note_whole(model)
        if gaps := " ".join(_gaps(model, is_new=known is None)):
            warnings.warn(
                f"This run doesn't go on as the saved one would have. {gaps} {REMEDY}", stacklevel=2
            )
