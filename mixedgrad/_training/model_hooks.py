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
from mixedgrad._tf import keras_internals
from mixedgrad._training import compiled_replicas, step
from mixedgrad._training.optimizer import LossScaleOptimizer

Method = Callable[..., Any]


def _replacement_for(model: keras.Model) -> LossScaleOptimizer | None:
    old = getattr(model, "optimizer", None)
    if not isinstance(old, keras.optimizers.Optimizer) or isinstance(old, LossScaleOptimizer):
        return None
    if isinstance(old, keras.optimizers.LossScaleOptimizer):
        new = LossScaleOptimizer(
            old.inner_optimizer, old.initial_scale, old.dynamic_growth_steps, name=old.name
        )
        if old.built:
            new.dynamic_scale.assign(old.dynamic_scale.numpy())
            new.step_counter.assign(old.step_counter.numpy())
        return new
    dtypes = {layer.compute_dtype for layer in keras_internals.all_layers(model)}
    # Keras would have wrapped this one itself, but for `auto_scale_loss=False`.
    declined = model.dtype_policy.name == "mixed_float16" or getattr(
        model, "_mixedgrad_unscaled", False
    )
    if declined or dtypes.isdisjoint({"float16", "bfloat16"}) or len(_optimizers_held(model)) > 1:
        return None
    if old.loss_scale_factor is not None:
        return LossScaleOptimizer(old, old.loss_scale_factor, dynamic=False)
    # A step of the user's own may never call `scale_loss`, since Keras didn't wrap its optimizer.
    if "float16" in dtypes and type(model).train_step is keras.Model.train_step:
        return LossScaleOptimizer(old)
    return LossScaleOptimizer(old, 1, dynamic=False)


def _optimizers_held(model: keras.Model) -> set[int]:
    return {id(v) for v in vars(model).values() if isinstance(v, keras.optimizers.Optimizer)}


def bring_optimizer(model: keras.Model) -> None:
    """Under a half policy, puts our optimizer in place of the compiled one, with its state."""
    with model.distribute_strategy.scope():
        new = _replacement_for(model)
        if new is None:
            return
        if new.inner_optimizer.built:
            new.build(keras_internals.built_variables(new.inner_optimizer))
    keras_internals.replace_optimizer(model, new)


def _compile(original: Method, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    by_replica = (
        kwargs.get("jit_compile") is True
        and not kwargs.get("run_eagerly")
        and compiled_replicas.is_possible(model)
    )
    result = original(*args, **kwargs | ({"jit_compile": False} if by_replica else {}))
    keras_internals.set_untracked(model, "_mixedgrad_compiles_replicas", by_replica)
    if not kwargs.get("auto_scale_loss", True) or hasattr(model, "_mixedgrad_unscaled"):
        model._mixedgrad_unscaled = not kwargs.get("auto_scale_loss", True)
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
    return step.with_skip_limit(model, function) if training else function


def _with_leading_axis(value: Any) -> tf.Tensor:
    return tf.expand_dims(value, 0)


def _make_train_function(original: Method, model: keras.Model, force: bool = False) -> Any:
    before = getattr(model, "optimizer", None)
    bring_optimizer(model)
    return original(force or getattr(model, "optimizer", None) is not before)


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


def _get_metrics_result_or_logs(original: Method, model: keras.Model, logs: Any) -> Any:
    if not isinstance(logs, dict):
        return original(logs)
    ours = {name: logs[name] for name in step.LOGGED if name in logs}
    return original({name: value for name, value in logs.items() if name not in ours}) | ours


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
}
