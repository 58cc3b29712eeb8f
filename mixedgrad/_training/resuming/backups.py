"""`BackupAndRestore`, made to go on from the very step, with the data and callbacks as they were.

A backup is Keras's weights file with one more dataset: an archive of the run. So the two are
written together or not at all, and Keras's own note of the epoch is made from it.
"""

import contextlib
import functools
import json
import pathlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf
from keras.callbacks import BackupAndRestore, CallbackList

from mixedgrad._scoped import Scoped
from mixedgrad._tf import epochs as keras_epochs
from mixedgrad._tf import keras_internals
from mixedgrad._tf.patches import Method
from mixedgrad._training import attachment
from mixedgrad._training.optimizer import saved_state, wrapping
from mixedgrad._training.optimizer.loss_scale import is_sharded
from mixedgrad._training.resuming import (
    archive,
    callback_state,
    drafts,
    gaps,
    inventory,
    settings,
    state,
    step_variables,
    unlisted,
)
from mixedgrad._training.resuming.place_in_data import PlaceInData

_RUN = "mixedgrad_run"
_FIRST_RELEASES = "mixedgrad_state"  # The seeds and the LoRA layers, as `save_state` holds them.


def _archive_in(path: Any, name: str) -> Any:
    with tf.io.gfile.GFile(str(path), "rb") as stream, h5py.File(stream, "r") as file:
        return archive.within(file, name)


def on_load_weights(
    original: Method, model: keras.Model, /, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    result = original(filepath, *args, **kwargs)
    gaps.note_possible_load(model)
    is_backup = pathlib.PurePath(str(filepath)).name == keras_epochs.BACKUP_NAME
    if is_backup and (rest := _archive_in(filepath, _FIRST_RELEASES)):
        # Another model, such as one without LoRA, gets Keras's part. `gaps` warns if it trains on.
        with contextlib.suppress(settings.MismatchError):
            saved_state.assign(state.variable_assignments(rest, inventory.variables_of(model)))
            gaps.note_whole(model)
    return result


def _saved_run(backup: BackupAndRestore) -> Mapping[str, Any] | None:
    """From the file that Keras is about to load, which is the second copy if the first is torn."""
    latest, second, _ = keras_epochs.backup_paths(backup)
    for path in filter(tf.io.gfile.exists, (latest, second)) if tf.io.gfile.exists(latest) else ():
        with contextlib.suppress(OSError):
            return _archive_in(path, _RUN)
    return None


def _epoch_variables(model: keras.Model) -> dict[str, Any]:
    ledger = attachment.lasting_ledger(model)
    flags = {"measured": ledger.measured, "counted": ledger.counted}
    return inventory.metric_variables_of(model) | flags


class _AfterEachEvent(keras.callbacks.Callback):
    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._action = action

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._action()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._action()


class _Run(keras.callbacks.Callback):
    """One call of `fit` that has a backup. As a callback it stands first in the list.

    Other callbacks change the model and themselves at the same moment as the backup asks to be
    saved. So it is saved after the last of them, wherever it stands itself.
    """

    def __init__(
        self, callbacks: CallbackList, backup: BackupAndRestore, place: PlaceInData
    ) -> None:
        super().__init__()
        self.set_model(callbacks.model)
        self._list, self._backup, self._place = callbacks, backup, place
        self._given = list(callbacks.callbacks)
        self._epoch, self._is_due, self._is_settled = 0, False, False
        self._save_backup: Callable[[], None] = lambda: None
        self.logs: dict[str, Any] = {}  # The last step's, in the middle of an epoch.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.logs = logs

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self.logs = epoch + 1, {}
        self._place.end_epoch()

    def _ask(self) -> None:
        self._is_due = True

    def _settle(self) -> None:
        self._is_settled = True

    def _described(self) -> dict[str, Any]:
        model, place = self.model, self._place.described()
        gathered = _epoch_variables(model) if place["turns"] else {}
        return {
            "epoch": self._epoch,
            "stopped_short_of": self._list.params.get("epochs") if model.stop_training else None,
            "place": place,
            "metrics": {key: each.numpy() for key, each in gathered.items()},
            "logs": self.logs,
            "callbacks": callback_state.of(self._given),
            "outside": step_variables.of(model).values(),
            "settings": settings.of(model),
        }

    def _save_if_due(self) -> None:
        is_due, self._is_due, self._is_settled = self._is_due, False, False
        if not is_due:
            return
        described, original = self._described(), self.model.save_weights

        def save_weights(filepath: str, overwrite: bool) -> None:
            with drafts.replacing(filepath) as draft:
                original(filepath=str(draft), overwrite=overwrite)
                with h5py.File(draft, "a") as file:
                    archive.add_to(file, _RUN, described)

        keras_epochs.set_backups_epoch(self._backup, self._epoch)
        with keras_internals.shadowed(self.model, "save_weights", save_weights):
            self._save_backup()

    @contextlib.contextmanager
    def in_the_list(self) -> Iterator[None]:
        given = self._given
        end = 1 + max(i for i, each in enumerate(given) if callback_state.has_state(each))
        settle, save = _AfterEachEvent(self._settle), _AfterEachEvent(self._save_if_due)
        self._list.callbacks = [self, *given[:end], settle, *given[end:], save]
        with keras_epochs.putting_off(self._backup, self._ask) as self._save_backup:
            try:
                yield
            except BaseException:
                # A later callback of the user's own has raised, and Keras would have saved by now.
                # Sharded state can't be saved unless every worker does.
                is_whole = not any(map(is_sharded, wrapping.optimizers_within(self.model)))
                if self._is_settled and is_whole:
                    self._save_if_due()
                raise
            finally:
                self._list.callbacks = given
                keras_epochs.set_first_epoch(self.model, None)  # Keras keeps it for the next `fit`.

    def begin(self, begin_callbacks: Callable[[], None]) -> None:
        saved = _saved_run(self._backup)
        is_midway = saved is not None and saved["place"]["turns"] > 0
        self._place.follow(is_saved_midway=is_midway or self._backup.save_freq != "epoch")
        if saved is None:
            begin_callbacks()
            return
        settings.require_same(saved["settings"], self.model)
        with tf.io.gfile.GFile(keras_epochs.backup_paths(self._backup)[2], "w") as file:
            file.write(json.dumps({"epoch": saved["epoch"], "batch": 0}))
        with callback_state.keeping_rows(self._given, saved["callbacks"]):
            begin_callbacks()
        callback_state.restore(self._given, saved["callbacks"])
        step_variables.of(self.model).assign(saved["outside"])
        last = saved["stopped_short_of"]
        if last is not None and last == self._list.params.get("epochs") and not is_midway:
            keras_epochs.set_first_epoch(self.model, last)
        elif self._place.fits(saved["place"]):
            self._place.go_back_to(saved["place"], functools.partial(self._arrive, saved))
        elif is_midway:
            warnings.warn(
                "The backup was made in the middle of an epoch with other batches, so that epoch "
                "starts over. To go on from its step, keep the data, batch_size and "
                "steps_per_execution.",
                stacklevel=2,
            )

    def _arrive(self, saved: Mapping[str, Any], iterator: Any) -> None:
        """In the middle of an epoch, after Keras has reset the metrics."""
        if not saved["metrics"].keys() <= _epoch_variables(self.model).keys():
            keras_epochs.build_metrics(self.model, iterator)
        unlisted.assign_fitting(_epoch_variables(self.model), saved["metrics"])
        self.logs = {k: v[()] if isinstance(v, np.ndarray) else v for k, v in saved["logs"].items()}


class _Fit:
    def __init__(self, model: keras.Model, stack: contextlib.ExitStack) -> None:
        self.model, self.stack = model, stack
        self.place: PlaceInData | None = None
        self.run: _Run | None = None


_fit = Scoped[_Fit | None](None)


def _fit_of(model: keras.Model) -> _Fit | None:
    return _fit.value if _fit.value is not None and _fit.value.model is model else None


def note_epochs(model: keras.Model, epochs: keras_epochs.Epochs) -> None:
    """The first that `fit` makes is its own, and any later one is the validation's."""
    if (fit := _fit_of(model)) is not None and fit.place is None:
        fit.place = PlaceInData(model, epochs)


def last_logs(model: keras.Model) -> dict[str, Any]:
    """For an epoch whose last step was taken before the backup."""
    fit = _fit_of(model)
    return {} if fit is None or fit.run is None else fit.run.logs


def _wrap_train_begin(original: Callable[..., None]) -> Callable[..., None]:
    def on_train_begin(callbacks: CallbackList, logs: Any = None) -> None:
        fit = _fit_of(callbacks.model)
        backups = [each for each in callbacks.callbacks if isinstance(each, BackupAndRestore)]
        if fit is None or fit.place is None or fit.run is not None or not backups:
            original(callbacks, logs)
            return
        fit.run = _Run(callbacks, backups[0], fit.place)
        fit.stack.enter_context(fit.run.in_the_list())
        fit.run.begin(functools.partial(original, callbacks, logs))

    return on_train_begin


@contextlib.contextmanager
def during_fit(model: keras.Model) -> Iterator[None]:
    with (
        keras_epochs.patch_train_begin(_wrap_train_begin),
        step_variables.of(model).between_steps(),
        contextlib.ExitStack() as stack,
        _fit.set(_Fit(model, stack)),
    ):
        yield
