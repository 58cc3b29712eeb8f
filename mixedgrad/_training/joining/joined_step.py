"""Keras's own `train_step` and `test_step`, for a part of a batch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._notices import silenced
from mixedgrad._tape.gradient_tape import GradientTape
from mixedgrad._tf import graphs, keras_internals, keras_losses
from mixedgrad._training import replicas
from mixedgrad._training.guard import journal
from mixedgrad._training.joining import loss_logs, loss_terms, shares
from mixedgrad._training.optimizer import compiled_update, part_counts
from mixedgrad._training.optimizer.loss_scale import LossScaleOptimizer

Passes = Callable[[Any], Any]


def _is_split(model: keras.Model, name: str, *, accumulates: bool) -> bool:
    strategy = model.distribute_strategy
    return (
        getattr(getattr(model, name), "__func__", None) is getattr(keras.Model, name)
        and keras_losses.has_standard_loss(model)
        and not isinstance(strategy, tf.distribute.TPUStrategy)
        and (accumulates or strategy.num_replicas_in_sync > 1)
    )


def is_for_training(model: keras.Model) -> bool:
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None or not model.trainable_weights:
        return False
    accumulates = part_counts.of(optimizer) is not None
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    # Another wrapper gives no way in to the accumulators, and a parameter server's workers race.
    is_closed = is_wrapper and not isinstance(optimizer, LossScaleOptimizer)
    races = isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy)
    is_possible = not (accumulates and (is_closed or races))
    return is_possible and _is_split(model, "train_step", accumulates=accumulates)


def is_for_testing(model: keras.Model) -> bool:
    return _is_split(model, "test_step", accumulates=False)


@contextlib.contextmanager
def _undone_if_empty(part: loss_terms.Part) -> Iterator[None]:
    """The statistics of no examples are NaN."""
    if replicas.count() == 1 or part.first_input.shape[0]:
        yield
        return
    with journal.writing_to(writes := journal.Journal()):
        yield
    for backup in writes.backups.values():
        if backup.before.dtype.is_floating and backup.before.shape.is_fully_defined():
            backup.restore(part.size == 0)


def _forward(model: keras.Model, data: Any, *, training: bool) -> tuple[Any, ...]:
    """The loss's terms, their sums for the logs, and a function that updates the other metrics."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    part = loss_terms.part_of(model, x)
    with _undone_if_empty(part):
        y_pred = keras_internals.call_in_mode(model, x, training=training)
    terms = loss_terms.terms_of(model, part, y, y_pred, weights)

    def measure() -> dict[str, Any]:
        with _undone_if_empty(part):
            return model.compute_metrics(x, y, y_pred, sample_weight=weights)

    return terms, loss_logs.sums_of(terms, part), measure


def _with_losses(logs: dict[str, Any], losses: dict[str, tf.Tensor]) -> dict[str, Any]:
    return {name: losses.get(name, value) for name, value in logs.items()}


def test_step(model: keras.Model, data: Any) -> dict[str, Any]:
    terms, sums, measure = _forward(model, data, training=False)
    losses = loss_logs.update(model, terms, *replicas.summed([sums]), training=False)
    return _with_losses(measure(), losses)


def _totals(values: Sequence[Any]) -> list[Any]:
    sums = iter(replicas.summed([each for each in values if each is not None]))
    return [None if each is None else next(sums) for each in values]


def _as_one(groups: list[shares.Group]) -> list[shares.Group]:
    """Replicas can agree on their counts before the backward pass, and so need only one."""
    counts = [each.divisor for each in groups]
    weights = (each.weight for each in shares.of_replicas(counts, _totals(counts)))
    return [shares.Group(sum(g.loss * w for g, w in zip(groups, weights, strict=True)), None)]


def train_step(model: keras.Model, data: Any, run: Callable[[Passes, Any], Any]) -> dict[str, Any]:
    """`run` calls the forward and backward passes on the data, and may compile them."""
    optimizer, terms = model.optimizer, []  # type: ignore[var-annotated]
    steps = getattr(optimizer, "inner_optimizer", optimizer).gradient_accumulation_steps

    def passes(data: Any) -> Any:
        with GradientTape(persistent=True) as tape:
            terms[:], sums, measure = _forward(model, data, training=True)
            groups = shares.groups_of(terms, steps or 1)
            if len(groups) > 1 and not steps and not graphs.under_xla():
                groups = _as_one(groups)
            losses = [optimizer.scale_loss(each.loss) for each in groups]
        # One loss of several needn't reach every weight.
        with silenced() if len(groups) > 1 else contextlib.nullcontext():
            by_group = [tape.gradient(each, model.trainable_weights) for each in losses]
        return by_group, [each.divisor for each in groups], sums, measure()

    by_group, counts, sums, logs = run(passes, data)
    variables, (*totals, sums) = model.trainable_weights, _totals([*counts, sums])
    losses = loss_logs.update(model, terms, sums, training=True)
    own = (
        shares.of_steps(optimizer, counts, totals) if steps else shares.of_replicas(counts, totals)
    )
    gradients = shares.weighed(by_group, own, variables)
    if steps and len(own) > 1:
        gradients = shares.with_later_groups(optimizer, gradients, by_group, own, variables)
    if isinstance(optimizer, LossScaleOptimizer):
        optimizer.scale_loss(sums)  # By this it knows of a bad loss on any replica.
    with part_counts.CARRY.set(own[0].carry if steps and counts[0] is not None else None):
        _apply(optimizer, gradients, variables)
    return _with_losses(logs, losses)


def _apply(optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    """A plain optimizer is given the replicas' sum, as the one inside ours is."""

    def apply(gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    is_keras_own = type(optimizer).__module__.startswith("keras.")
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if is_wrapper or not (is_keras_own or optimizer.gradient_accumulation_steps):
        apply(gradients, variables)
        return
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
    carried = part_counts.carrying(optimizer, apply, part_counts.CARRY.value)

    def update(sums: Sequence[Any], cause: tf.Tensor) -> None:
        compiled_update.run(lambda g, _: carried(g, variables), optimizer, variables, sums, cause)

    counters = [keras_internals.raw_iterations(optimizer)]
    replicas.update_together(update, gradients, variables, counters, tf.zeros([], tf.int64))
