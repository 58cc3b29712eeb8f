"""Hooks on the methods that run a model's steps and gather their logs."""

from typing import Any

import keras

from mixedgrad._float32_parts import choosing
from mixedgrad._memory.checkpoints import takeover
from mixedgrad._tf import distribution
from mixedgrad._tf.patches import Method
from mixedgrad._training import attachment
from mixedgrad._training.guard import logs
from mixedgrad._training.hooks import averages, step
from mixedgrad._training.optimizer.forwarding import WithExtras
from mixedgrad._training.resuming import backups, gaps


def on_get_metrics_result_or_logs(original: Method, model: keras.Model, last: Any) -> Any:
    """Keras makes an epoch's logs with this, from those of its `last` step."""
    if not last and (saved := backups.last_logs(model)):
        return dict(saved)
    ledger = attachment.ledger_of(model)
    if ledger is None or not ledger.logged:
        return original(last)
    if not isinstance(last, dict) or not last.keys() >= set(ledger.logged):  # From `evaluate`.
        return original(last)
    ledger.report()
    ours = {name: last[name] for name in ledger.logged}
    theirs = original({name: value for name, value in last.items() if name not in ours})
    counted = ledger.counted.numpy()
    distribution.write(ledger.counted, 0)
    return (theirs if counted else logs.as_nan(theirs)) | ours


def on_reset_metrics(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    ledger = attachment.ledger_of(model)
    if ledger is not None and ledger.counting:
        distribution.write(ledger.measured, 0)
    return original(*args, **kwargs)


def on_train_on_batch(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    """Returns what Keras's does. A dictionary still answers for the guard's own logs."""
    with step.WITHHELD.set({}) as withheld:
        result = with_checkpoints(original, model, *args, **kwargs)
    if isinstance(result, dict) and withheld:
        return WithExtras(result, {name: float(value) for name, value in withheld.items()})
    return result


def with_checkpoints(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    with takeover.WITHOUT_A_TAPE.here(), choosing.for_its_data(model):
        return original(*args, **kwargs)


def with_callbacks(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    with averages.swapping_masters(model):
        return with_checkpoints(original, model, *args, **kwargs)


def on_fit(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    gaps.note_possible_load(model)
    ledger = attachment.ledger_of(model)
    if ledger is not None:
        distribution.write(ledger.counted, 0)
    with backups.during_fit(model):
        return with_callbacks(original, model, *args, **kwargs)
