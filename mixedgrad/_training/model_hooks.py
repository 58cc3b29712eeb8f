"""The methods of `keras.Model` that `attach` and `install` wrap.

Each hook takes the original method, bound, and then the model and that method's arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mixedgrad import _tape_options
from mixedgrad._dtypes import widen
from mixedgrad._notices import warn_once
from mixedgrad._tf import distribution, keras_internals
from mixedgrad._training import averages, compiled_replicas, logs, step
from mixedgrad._training.forwarding import WithExtras
from mixedgrad._training.wrapping import bring_optimizer

Method = Callable[..., Any]


def _compile(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    by_replica = (
        kwargs.get("jit_compile") is True
        and not kwargs.get("run_eagerly")
        and compiled_replicas.is_possible(model)
    )
    result = original(*args, **kwargs | ({"jit_compile": False} if by_replica else {}))
    keras_internals.set_untracked(model, "_mixedgrad_compiles_replicas", by_replica)
    if not kwargs.get("auto_scale_loss", True) or hasattr(model, "_mixedgrad_unscaled"):
        model._mixedgrad_unscaled = not kwargs.get("auto_scale_loss", True)
    if model.train_function is None:
        step.drop_ledger(model)
    bring_optimizer(model)
    return result


def _on_several_workers(model: keras.Model) -> bool:
    return keras_internals.reduces_across_workers(model.distribute_strategy)


def set_tape_options(model: keras.Model, options: _tape_options.TapeOptions) -> None:
    keras_internals.set_untracked(model, "_mixedgrad_options", frozenset(options.items()))


def _make_function(original: Method, model: keras.Model, step_function: step.Step) -> step.Step:
    training = step_function == model.train_step
    if training and getattr(model, "_mixedgrad_compiles_replicas", False) and not model.run_eagerly:
        step_function = functools.partial(compiled_replicas.train_step, model)
    inner = step.on_our_tape(model, step_function) if training else step_function

    def run(data: Any) -> Any:
        with _tape_options.by_default(dict(getattr(model, "_mixedgrad_options", ()))):
            return inner(data)

    if _on_several_workers(model):
        # Keras averages the workers' logs over an axis 0, which scalars don't have.
        function = original(lambda data: tf.nest.map_structure(_with_leading_axis, run(data)))
    else:
        function = original(run)
    return step.with_reports(model, function) if training else function


def _with_leading_axis(value: Any) -> tf.Tensor:
    return tf.expand_dims(value, 0)


def _make_train_function(original: Method, model: keras.Model, force: bool = False) -> Any:
    before = getattr(model, "optimizer", None)
    bring_optimizer(model)
    result = original(force or getattr(model, "optimizer", None) is not before)
    if step.ledger_of(model) is None:
        warn_once(
            f"{type(model).__name__} makes its own train_function, so attach can neither guard its "
            "step nor give it mixedgrad's tape. Override train_step instead, or call "
            "super().make_train_function()."
        )
    return result


def _maybe_symbolic_build(
    original: Method, model: keras.Model, iterator: Any = None, data_batch: Any = None
) -> None:
    if iterator is None or not _on_several_workers(model):
        original(iterator=iterator, data_batch=data_batch)
        return
    # Keras would average the first batch over the workers, and fail. Any replica's will do.
    strategy = model.distribute_strategy
    batch = next(next(iter(iterator))[-1])
    with strategy.scope():
        keras_internals.build_from_batch(model, strategy.experimental_local_results(batch)[0])


def _get_metrics_result_or_logs(original: Method, model: keras.Model, last: Any) -> Any:
    """Keras makes an epoch's logs with this, from those of its `last` step."""
    ledger = step.ledger_of(model)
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


def _reset_metrics(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    ledger = step.ledger_of(model)
    if ledger is not None and ledger.counting:
        distribution.write(ledger.measured, 0)
    return original(*args, **kwargs)


def _train_on_batch(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    """Returns what Keras's does. A dictionary still answers for the guard's own logs."""
    with step.withholding_logs() as withheld:
        result = original(*args, **kwargs)
    if isinstance(result, dict) and withheld:
        return WithExtras(result, {name: float(value) for name, value in withheld.items()})
    return result


def _with_callbacks(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    with averages.swapping_masters():
        return original(*args, **kwargs)


def _fit(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    ledger = step.ledger_of(model)
    if ledger is not None:
        distribution.write(ledger.counted, 0)
    return _with_callbacks(original, model, *args, **kwargs)


def _aggregate_additional_loss(original: Method, model: keras.Model, loss: Any) -> Any:
    # Keras can't add a half variable's regularizer to the float32 loss.
    return original(widen(loss))


HOOKS: dict[str, Method] = {
    "_aggregate_additional_loss": _aggregate_additional_loss,
    "compile": _compile,
    "make_train_function": _make_train_function,
    "_make_function": _make_function,
    "_maybe_symbolic_build": _maybe_symbolic_build,
    "_get_metrics_result_or_logs": _get_metrics_result_or_logs,
    "reset_metrics": _reset_metrics,
    "train_on_batch": _train_on_batch,
    "fit": _fit,
    "evaluate": _with_callbacks,
    "predict": _with_callbacks,
}
