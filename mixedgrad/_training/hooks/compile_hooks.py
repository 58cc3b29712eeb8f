"""Hooks on the methods that compile a model and make its step functions."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._float32_parts import choosing
from mixedgrad._memory import choice
from mixedgrad._memory.checkpoints import takeover
from mixedgrad._notices import warn_once
from mixedgrad._tape import tape_options
from mixedgrad._tf import keras_internals
from mixedgrad._tf.patches import Method
from mixedgrad._tf.runtime import converted, unconverted
from mixedgrad._training import attachment
from mixedgrad._training.hooks import by_shape, compiled_replicas, step
from mixedgrad._training.joining import joined_step
from mixedgrad._training.optimizer.wrapping import bring_optimizer, note_declined
from mixedgrad._training.resuming import backups
from mixedgrad._training.second_order import fit_step

_WITHOUT_A_PLAN = functools.partial(choice.HAS_ROOM.set, True)


def on_compile(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    by_replica = (
        kwargs.get("jit_compile") is True
        and not kwargs.get("run_eagerly")
        and compiled_replicas.is_possible(model)
    )
    result = original(*args, **kwargs | ({"jit_compile": False} if by_replica else {}))
    keras_internals.set_untracked(model, "_mixedgrad_compiles_replicas", by_replica)
    note_declined(model, declined=not kwargs.get("auto_scale_loss", True))
    if model.train_function is None:
        attachment.drop_ledger(model)
    bring_optimizer(model)
    choosing.apply_to(model)
    return result


def _on_several_workers(model: keras.Model) -> bool:
    return keras_internals.reduces_across_workers(model.distribute_strategy)


def on_make_function(
    original: Method, model: keras.Model, step_function: step.StepFunction
) -> step.StepFunction:
    choosing.apply_to(model)
    make = functools.partial(_make_function, original, model, step_function)
    if step_function != model.train_step:
        return make()
    return step.with_reports(model, step.kept_current(model, make))


def _train_step(model: keras.Model) -> step.StepFunction:
    if fit_step.is_for(model):
        return step.on_our_tape(model, functools.partial(fit_step.train_step, model))
    if getattr(model, "_mixedgrad_compiles_replicas", False) and not model.run_eagerly:
        return step.on_our_tape(model, functools.partial(compiled_replicas.train_step, model))
    if joined_step.is_for_training(model):
        joined = functools.partial(joined_step.train_step, model, run=operator.call)
        return step.on_our_tape(model, joined)
    return step.on_our_tape(model, model.train_step)


def _other_step(model: keras.Model, step_function: step.StepFunction) -> step.StepFunction:
    if step_function == model.test_step and joined_step.is_for_testing(model):
        return _planned(unconverted(functools.partial(joined_step.test_step, model)))
    return _planned(step_function)


@contextlib.contextmanager
def trial_step(
    model: keras.Model, options: tape_options.TapeOptions, around: by_shape.Around
) -> Iterator[step.StepFunction]:
    """The training step with other options, to be traced and not run."""
    with (
        keras_internals.shadowed(model, attachment.OPTIONS, frozenset(options.items())),
        keras_internals.shadowed(model, attachment.LEDGER, None),
        attachment.lending_a_wrapper(model),
    ):
        yield _with_options(model, _train_step(model), around)


def _make_function(
    original: Method, model: keras.Model, step_function: step.StepFunction
) -> step.StepFunction:
    training = step_function == model.train_step
    inner = _train_step(model) if training else _other_step(model, step_function)

    def make(around: by_shape.Around) -> step.StepFunction:
        run = _with_options(model, inner, around)
        if _on_several_workers(model):
            # Keras averages the workers' logs over an axis 0, which scalars don't have.
            return original(lambda data: tf.nest.map_structure(_with_leading_axis, run(data)))
        return original(run)

    if _needs_shapes(model, training=training):
        return by_shape.on_iterators(model, make)
    return make(contextlib.nullcontext if training else _WITHOUT_A_PLAN)


def options_of(model: keras.Model) -> tape_options.TapeOptions:
    return tape_options.installed | attachment.own_options(model)


def _needs_shapes(model: keras.Model, *, training: bool) -> bool:
    options = options_of(model)
    has_share = training and options.get("activation_memory", 1) < 1
    has_matrix = training and fit_step.needs_shapes(model)
    return options.get("memory_budget") is not None or has_share or has_matrix


def _planned(step_function: step.StepFunction) -> step.StepFunction:
    return unconverted(lambda data: tape_options.planned(lambda: converted(step_function)(data)))


def _with_options(
    model: keras.Model, inner: step.StepFunction, around: by_shape.Around
) -> step.StepFunction:
    def run(data: Any) -> Any:
        with (
            tape_options.by_default(attachment.own_options(model)),
            takeover.WITHOUT_A_TAPE.here(),
            around(),
        ):
            return inner(data)

    return run


def on_make_predict_function(original: Method, model: keras.Model, force: bool = False) -> Any:
    is_made = model.predict_function is not None and not force
    if not is_made:
        choosing.apply_to(model)
    if is_made or not _needs_shapes(model, training=False):
        return original(force)

    def make(around: by_shape.Around) -> step.StepFunction:
        original(True)
        function, model.predict_function = model.predict_function, whole
        run = _with_options(model, _planned(model.predict_step), around)

        def with_a_plan(batches: Any) -> Any:
            with keras_internals.shadowed(model, "predict_step", run):
                return function(batches)

        return with_a_plan

    whole = None
    whole = model.predict_function = by_shape.on_lists(make)
    return whole


def _with_leading_axis(value: Any) -> tf.Tensor:
    return tf.expand_dims(value, 0)


def on_make_train_function(original: Method, model: keras.Model, force: bool = False) -> Any:
    before = getattr(model, "optimizer", None)
    bring_optimizer(model)
    result = original(force or getattr(model, "optimizer", None) is not before)
    if attachment.ledger_of(model) is None:
        warn_once(
            f"{type(model).__name__} makes its own train_function, so attach can neither guard its "
            "step nor give it mixedgrad's tape. Override train_step instead, or call "
            "super().make_train_function()."
        )
    return result


def on_maybe_symbolic_build(
    original: Method, model: keras.Model, iterator: Any = None, data_batch: Any = None
) -> None:
    if iterator is not None:
        backups.note_epochs(model, iterator)
    if iterator is None or model.distribute_strategy.num_replicas_in_sync == 1:
        original(iterator=iterator, data_batch=data_batch)
        return
    # Keras would average the first batch's parts, which fails on several workers, or if they differ
    # in size. Any replica's will do.
    strategy = model.distribute_strategy
    batch = next(next(iter(iterator))[-1])
    with strategy.scope():
        keras_internals.build_from_batch(model, strategy.experimental_local_results(batch)[0])
