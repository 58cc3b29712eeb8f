"""`attach`, `install` and `uninstall`."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from mixedgrad._float32_parts import choosing
from mixedgrad._memory.checkpoints import takeover
from mixedgrad._tape import tape_options
from mixedgrad._tf import keras_internals, keras_layers, own_methods, private, runtime
from mixedgrad._tf.patches import Patch
from mixedgrad._training import attachment
from mixedgrad._training.hooks import model_hooks, rebinding
from mixedgrad._training.optimizer import wrapping

_Model = TypeVar("_Model", bound=keras.Model)


def _forget_functions(model: keras.Model) -> None:
    model.train_function = model.test_function = model.predict_function = None


def attach(model: _Model, **options: Any) -> _Model:
    """Makes `model` train on mixedgrad, and returns it.

    Call it before or after `compile`. The model's own `train_step` is kept, and its
    `tf.GradientTape` means ours while it runs. A step with an inf or NaN is skipped, and the
    model's files hold all of its training. Under a half policy only the activations are rounded,
    and the optimizer is wrapped in `LossScaleOptimizer`.

    Args:
        model: Any Keras model.
        **options: `memory_budget`, `compile_pieces`, and keyword options of `GradientTape`, such as
            `kernels`, which are the defaults of each tape that a step opens. They replace those of
            an earlier `attach`. A budget is the most that a step of `fit`, `evaluate` or `predict`
            may take beside the weights and the optimizer's state: bytes, a size such as "6GiB", or
            "auto". On a GPU, a step without XLA still has its update and its float16 scaling
            compiled, unless `compile_pieces` is false.
    """
    private.require_tensorflow_backend()
    tape_options.require_valid(options)
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"attach needs a keras.Model. Received: {type(model).__name__}. For a custom loop, "
            "use mixedgrad.GradientTape or mixedgrad.install()."
        )
    for name, hook in model_hooks.HOOKS.items():
        own_methods.wrap(model, name, hook)
    choosing.apply_to(model)
    attachment.note_attached(model, options)
    wrapping.bring_optimizer(model)
    keras_layers.forget_traces(model)
    return model


_RUNS_STEPS = ("evaluate", "make_predict_function", "make_train_function")
_installed: list[contextlib.ExitStack] = []
_traced_while_installed: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def is_installed() -> bool:
    return bool(_installed)


def _for_every_model(name: str) -> Callable[[Any], Any]:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
            if attachment.is_attached(model):
                return original(model, *args, **kwargs)
            if name in _RUNS_STEPS and model not in _traced_while_installed:
                _traced_while_installed.add(model)
                _forget_functions(model)
            return model_hooks.HOOKS[name](
                functools.partial(original, model), model, *args, **kwargs
            )

        return method

    return wrap


def _set_options(options: tape_options.TapeOptions) -> None:
    if options != tape_options.installed:
        tape_options.installed = dict(options)
        _forget_traces()


def _forget_traces() -> None:
    for model in _traced_while_installed:
        _forget_functions(model)
    _traced_while_installed.clear()


def install(**options: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes every model, and every use of `tf.GradientTape`, run on mixedgrad.

    It takes effect at once. Used in a `with` statement, it ends with the block. An alias of
    `tf.GradientTape` that was taken earlier, or a `tf.function` traced earlier, stays stock.

    Args:
        **options: As for `attach`, as the defaults of every tape and every model. Those given to
            `attach` come first, and a second `install` adds to the first's.
    """
    private.require_tensorflow_backend()
    tape_options.require_valid(options)
    before = tape_options.installed
    _set_options(before | options)
    block = contextlib.ExitStack()  # Its callback runs only if a `with` statement is given it.
    if _installed:
        block.callback(lambda: _set_options(before if _installed else {}))
        return block
    runtime.import_aliases_of_the_tape()
    with contextlib.ExitStack() as patches:
        patches.enter_context(rebinding.OUR_TAPE.everywhere())
        patches.enter_context(takeover.WITHOUT_A_TAPE.everywhere())
        for name in model_hooks.HOOKS.keys() - model_hooks.ONLY_WHEN_ATTACHED:
            # Keras compares a model's `compile` with its base's, to see if it was overridden.
            owner = keras_internals.defining_class(keras.Model, name)
            patches.enter_context(Patch(owner, name, _for_every_model(name)))
        _installed.append(patches.pop_all())
    block.callback(uninstall)
    return block


def uninstall() -> None:
    """Undoes `install`. Attached models stay attached, and optimizers stay as they are."""
    while _installed:
        _installed.pop().close()
    _set_options({})
    _forget_traces()
