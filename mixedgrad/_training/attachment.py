"""What `attach` keeps on a model: its options, and the ledger of its steps."""

import contextlib
import weakref
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._tape import tape_options
from mixedgrad._tf import keras_internals
from mixedgrad._training.guard.ledger import Ledger
from mixedgrad._training.optimizer import masters, wrapping
from mixedgrad._training.optimizer.loss_scale import LossScaleOptimizer, tally_of
from mixedgrad._training.second_order import fit_step

OPTIONS, LEDGER = "_mixedgrad_options", "_mixedgrad_ledger"

_attached: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def note_attached(model: keras.Model, options: tape_options.TapeOptions) -> None:
    keras_internals.set_untracked(model, OPTIONS, frozenset(options.items()))
    _attached.add(model)


def is_attached(model: Any) -> bool:
    return model in _attached


def shares_layers_with_one(model: keras.Layer) -> bool:
    """As a task's backbone does, which keras-hub saves by itself."""
    own = set(keras_internals.all_layers(model))
    return any(not own.isdisjoint(keras_internals.all_layers(each)) for each in list(_attached))


def own_options(model: keras.Model) -> dict[str, Any]:
    return dict(getattr(model, OPTIONS, ()))


def ledger_of(model: keras.Model) -> Ledger | None:
    return getattr(model, LEDGER, None)


def drop_ledger(model: keras.Model) -> None:
    keras_internals.set_untracked(model, LEDGER, None)


def _can_be_lent_a_wrapper(model: keras.Model) -> bool:
    """Whether a wrapper with a scale of 1 would leave its optimizer as it is."""
    optimizer = getattr(model, "optimizer", None)
    return (
        isinstance(optimizer, keras.optimizers.Optimizer)
        and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        and optimizer.loss_scale_factor is None
        and wrapping.has_standard_step(model)
        and not fit_step.is_for(model)
        and not any(map(masters.needs_master, model.weights))
    )


def lasting_ledger(model: keras.Model) -> Ledger:
    ledger = ledger_of(model)
    if ledger is None:
        with tf.init_scope(), model.distribute_strategy.scope():
            is_lent = _can_be_lent_a_wrapper(model)
            inner = model.optimizer if is_lent else keras.optimizers.SGD(name="idle")
            ledger = Ledger(tally_of(LossScaleOptimizer(inner, 1, dynamic=False, name="spare")))
        keras_internals.set_untracked(model, LEDGER, ledger)
    return ledger


def lending_a_wrapper(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Has Keras's own step reach a plain optimizer through ours, which never writes a bad update.

    Taking one back would cost a copy of the weights and the slots. Outside the step the model has
    its plain optimizer, so stock Keras still loads its files.
    """
    spare = lasting_ledger(model).spare.optimizer
    if spare.inner_optimizer is not getattr(model, "optimizer", None):
        return contextlib.nullcontext()
    return keras_internals.shadowed(model, "optimizer", spare)
