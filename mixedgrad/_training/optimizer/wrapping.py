"""Which of a model's optimizers get wrapped in ours."""

from collections.abc import Iterator
from typing import Any

import keras
from keras.optimizers import Optimizer

from mixedgrad._tf import keras_internals
from mixedgrad._training.optimizer import part_counts
from mixedgrad._training.optimizer.loss_scale import LossScaleOptimizer, bypass_inner_overrides

_DECLINED, _FIRST_RATE = "_mixedgrad_unscaled", "_mixedgrad_first_rate"


def _members(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


def models_within(model: keras.Model) -> Iterator[keras.Model]:
    return (each for each in keras_internals.all_layers(model) if isinstance(each, keras.Model))


def optimizers_within(model: keras.Model) -> list[Optimizer]:
    """Those that it or a model inside it holds as attributes, or in lists or dictionaries."""
    values = (value for each in models_within(model) for value in list(vars(each).values()))
    members = (member for value in values for member in _members(value))
    return list({id(each): each for each in members if isinstance(each, Optimizer)}.values())


def has_standard_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__func__", None) is keras.Model.train_step


def half_dtypes(model: keras.Model) -> set[str]:
    layers = keras_internals.all_layers(model)
    return {layer.compute_dtype for layer in layers} & {"float16", "bfloat16"}


def _is_wrapper(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def _was_left_plain(model: keras.Model) -> bool:
    """Whether it has a plain optimizer where Keras would have wrapped it."""
    optimizer = getattr(model, "optimizer", None)
    is_plain = optimizer is not None and not _is_wrapper(optimizer)
    return is_plain and model.dtype_policy.name == "mixed_float16"


def first_rate(optimizer: Optimizer, known: float | None = None) -> float | None:
    """Its rate when we first saw it, by which a resumed run is told from a new stage."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if known is not None or _FIRST_RATE not in vars(inner):
        keras_internals.set_untracked(
            inner, _FIRST_RATE, known or keras_internals.fixed_rate(inner)
        )
    return vars(inner)[_FIRST_RATE]


def note_declined(model: keras.Model, *, declined: bool) -> None:
    keras_internals.set_untracked(model, _DECLINED, declined)


def has_declined(model: keras.Model) -> bool:
    """Whether it was compiled with `auto_scale_loss=False`, of which Keras keeps no record.

    A plain optimizer shows that only if Keras's own `compile` put it there.
    """
    if vars(model).get(_DECLINED):
        return True
    is_keras_own = type(model).compile is keras.Model.compile
    return (
        is_keras_own
        and _was_left_plain(model)
        and model.optimizer is keras_internals.compiled_optimizer(model)
    )


def _in_place_of_keras_wrapper(old: keras.optimizers.LossScaleOptimizer) -> LossScaleOptimizer:
    new = LossScaleOptimizer(
        old.inner_optimizer, old.initial_scale, old.dynamic_growth_steps, name=old.name
    )
    if old.built:
        new.dynamic_scale.assign(old.dynamic_scale.numpy())
        new.step_counter.assign(old.step_counter.numpy())
    bypass_inner_overrides(new)
    return new


def _replacement_for(model: keras.Model) -> LossScaleOptimizer | None:
    old = getattr(model, "optimizer", None)
    if type(old) is keras.optimizers.LossScaleOptimizer:  # A subclass has ways of its own.
        return _in_place_of_keras_wrapper(old)
    if not isinstance(old, Optimizer) or _is_wrapper(old):
        return None
    held = {id(each) for each in vars(model).values() if isinstance(each, Optimizer)}
    dtypes = half_dtypes(model)
    if has_declined(model) or _was_left_plain(model) or not dtypes or len(held) > 1:
        return None
    if old.loss_scale_factor is not None:
        return LossScaleOptimizer(old, old.loss_scale_factor, dynamic=False, name=old.name)
    # A step of the user's own was written for a plain optimizer, whose gradients aren't scaled.
    if "float16" in dtypes and has_standard_step(model):
        return LossScaleOptimizer(old, name=old.name)
    return LossScaleOptimizer(old, 1, dynamic=False, name=old.name)


def bring_optimizer(model: keras.Model) -> None:
    """Under a half policy, puts our optimizer in place of the compiled one, with its state."""
    with model.distribute_strategy.scope():
        new = _replacement_for(model)
        if new is not None:
            if new.inner_optimizer.built:
                new.build(keras_internals.built_variables(new.inner_optimizer))
            keras_internals.replace_optimizer(model, new)
    optimizer = getattr(model, "optimizer", None)
    if isinstance(optimizer, Optimizer):
        part_counts.of(optimizer)  # Before any loading.
    for each in optimizers_within(model):
        first_rate(each)
    # Also after loading, when nothing else shows that ours stands in for Keras's wrapper.
    if isinstance(optimizer, LossScaleOptimizer) and model.dtype_policy.name == "mixed_float16":
        bypass_inner_overrides(optimizer)
