"""A model's own `train_step`, run on our tape and guarded against bad batches."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._scoped import Scoped
from mixedgrad._tape import tape_options
from mixedgrad._tf import graphs, half_draws
from mixedgrad._tf.distribution import read
from mixedgrad._tf.keras_layers import metrics_within
from mixedgrad._tf.runtime import converted, unconverted
from mixedgrad._training import attachment
from mixedgrad._training.guard import guard, logs
from mixedgrad._training.guard.ledger import Ledger
from mixedgrad._training.guard.tallies import AnyTally, KerasTally
from mixedgrad._training.hooks import missing_gradients, rebinding
from mixedgrad._training.optimizer import wrapping
from mixedgrad._training.optimizer.loss_scale import LossScaleOptimizer, revision_of, tally_of
from mixedgrad._training.resuming import gaps, inventory, step_variables
from mixedgrad._training.second_order import fit_step

StepFunction = Callable[[Any], Any]
_MOST_STEPS_UNSEEN = 100


def _logs_by_name(model: keras.Model) -> bool:
    """Whether each of its logs is known to be the result of the one metric of that name."""
    methods = (getattr(model, name) for name in ("compute_metrics", "get_metrics_result"))
    is_stock = all(getattr(each, "__module__", "").startswith("keras.src.") for each in methods)
    return is_stock and len(metrics_within(model)) == len({each.name for each in model.metrics})


def _tallies(model: keras.Model) -> list[AnyTally]:
    return [
        tally_of(each) if isinstance(each, LossScaleOptimizer) else KerasTally(each)
        for each in wrapping.optimizers_within(model)
        if isinstance(each, keras.optimizers.LossScaleOptimizer) and hasattr(each, "dynamic_scale")
    ]


def _own_logs(model: keras.Model, ledger: Ledger) -> dict[str, tf.Tensor]:
    """A second-order optimizer counts its own skips, and has no loss scale to log."""
    found: dict[str, tf.Tensor] = {}
    searching = fit_step.optimizers_of(model)
    for optimizer in searching:
        found |= optimizer.logs()
    if ledger.used or not searching:
        found |= logs.of_the_guard(ledger, is_half=bool(wrapping.half_dtypes(model)))
    return found


def _guarded(model: keras.Model, ledger: Ledger, step: Callable[[], Any]) -> Any:
    standard = wrapping.has_standard_step(model)
    watch = guard.Guard(
        ledger,
        held=lambda: _tallies(model),
        metrics=lambda: [variable for each in metrics_within(model) for variable in each.variables],
        seeds=lambda: inventory.seeds_of(model),
        standard=standard,
    )
    is_ours = standard and isinstance(model.optimizer, LossScaleOptimizer)
    renamed = [] if standard and _logs_by_name(model) else metrics_within(model)
    with (
        guard.watching(watch, plain_optimizers=not is_ours),
        logs.tracing_results(renamed) as origins,
    ):
        reported = step()
        skipped = watch.finish()
    ledger.has_float16 = "float16" in wrapping.half_dtypes(model)
    for effect in sorted(watch.journal.effects):
        ledger.warn_once(
            f"A skipped step restores every variable, but not {effect}. skipped_steps makes no "
            "claim about that: keep such state in a variable, or check it yourself."
        )
    if not isinstance(reported, dict):
        return reported
    # Until a step counts, the metrics are empty. Then the batch's own values stand, as on stock.
    restored = skipped & (read(ledger.measured) > 0)
    reported = logs.without_the_step(
        reported, restored, metrics_within(model), origins, watch.journal
    )
    ours = {name: each for name, each in _own_logs(model, ledger).items() if name not in reported}
    ledger.logged = tuple(ours)
    return reported | ours


def on_our_tape(model: keras.Model, step: StepFunction) -> StepFunction:
    """A step that is a `tf.function` is traced anew, since its old traces use the stock tape."""
    ledger = attachment.lasting_ledger(model)
    ledger.used, ledger.counting, ledger.logged = {}, [], ()
    body = graphs.undecorated(model, "train_step")

    def guarded(data: Any) -> Any:
        run = step if body is None else converted(body)
        with (
            rebinding.OUR_TAPE.here(),
            half_draws.EXACT_DROPOUT.here(),
            missing_gradients.explained(model),
            step_variables.of(model).in_a_step(),
        ):
            return _guarded(model, ledger, lambda: run(data))

    @unconverted
    def train_step(data: Any) -> Any:
        return tape_options.planned(lambda: guarded(data))

    return train_step if body is None else graphs.decorated_like(step, train_step)


# If it is a dictionary, the guard's own logs go there, and not into what a step returns.
WITHHELD = Scoped[Any](None)


def kept_current(model: keras.Model, make_function: Callable[[], StepFunction]) -> StepFunction:
    """The train function, made again whenever an option of an optimizer has changed."""
    ledger, function = attachment.lasting_ledger(model), make_function()
    traced: list[tuple[Any, int]] = []

    def current(iterator: Any) -> Any:
        nonlocal function
        if any(revision_of(optimizer) != revision for optimizer, revision in traced):
            function = make_function()
        try:
            with attachment.lending_a_wrapper(model):
                return function(iterator)
        finally:
            traced[:] = [
                (each.optimizer, revision_of(each.optimizer)) for each in ledger.used.values()
            ]

    return current


def with_reports(model: keras.Model, train_function: StepFunction) -> StepFunction:
    """Warns and raises about skips. In `fit` it waits for the device only now and then."""
    ledger, safe_steps = attachment.lasting_ledger(model), 0

    def checked(iterator: Any) -> Any:
        nonlocal safe_steps
        gaps.look_before_a_step(model)
        reported, withheld = train_function(iterator), WITHHELD.value
        if not ledger.counting:
            return reported
        safe_steps -= model.steps_per_execution
        if safe_steps <= 0 or withheld is not None:
            safe_steps = min(ledger.report(), _MOST_STEPS_UNSEEN)
        if withheld is not None:
            withheld |= {name: reported.pop(name) for name in ledger.logged}
        return reported

    return checked
