"""Where `fit` is in its data, and the way back there in another process.

A resumed run takes Keras's own turns through the earlier epochs, without their batches. So it makes
the same iterators and the same calls of `on_epoch_end`, and seeded shuffles go on as they would
have. The iterator that was in use is then given its saved state. One that runs Python has none, and
one whose seeded shuffle has run out lacks a part, so their batches are read again from the start.
"""

import contextlib
import itertools
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._tf import epochs as keras_epochs
from mixedgrad._tf import resources
from mixedgrad._tf.epochs import Turns
from mixedgrad._training.resuming.python_state import PythonState

_UNSAVEABLE = (
    "its place can't be saved, as a Python generator's can't, or a dataset's on several replicas. "
    "It will be read again up to that batch, which is right only if it gives the same order each "
    "time. Seed its shuffles, or use arrays or a PyDataset."
)


def _warn(limit: str) -> None:
    warnings.warn(
        f"A run that is resumed from a backup can't replay this data: {limit}", stacklevel=2
    )


class PlaceInData:
    """Of one call of `fit`. It follows the turns once `follow` has been called."""

    def __init__(self, model: keras.Model, epochs: keras_epochs.Epochs) -> None:
        self._model, self._epochs, self._python = model, epochs, PythonState(epochs.data_adapter)
        self._finished: list[tuple[int, bool]] = []  # Each epoch's turns, and if its data ran out.
        self._turns, self._has_run_out, self._can_save_iterator = 0, False, False
        self._iterator: Any = None
        self._shuffles: list[list[int]] | None = None  # Their seeds, if all have them.
        self._seed, self._passes = secrets.randbits(30), itertools.count(1)
        # The number of epochs before the iterator in use began, and Python's state at that time.
        self._start: tuple[int, Any] = 0, None
        self._saved: Mapping[str, Any] | None = None
        self._on_arrival: Callable[[Any], None] = lambda _: None

    def follow(self, *, is_saved_midway: bool) -> None:
        """`is_saved_midway`: whether a backup may be made before an epoch's end."""
        keras_epochs.wrap_turns(self._epochs, self._turns_of_an_epoch)
        if not (is_saved_midway or self._epochs.steps_per_epoch):
            return
        dataset = keras_epochs.dataset_of(self._epochs)
        types = set() if dataset is None else keras_epochs.op_types_in(dataset)
        is_readable = dataset is not None and "GeneratorDataset" not in types
        self._can_save_iterator = is_readable and not keras_epochs.is_distributed(self._epochs)
        if not self._can_save_iterator:
            keras_epochs.seed_each_pass(
                self._epochs, self._model.distribute_strategy, self._next_seed
            )
        self._shuffles = keras_epochs.seeds_of(dataset) if is_readable else None
        self._warn_of_limits(types, has_order=self._can_save_iterator or self._shuffles is not None)

    def _next_seed(self) -> int:
        return self._seed + next(self._passes)

    def _warn_of_limits(self, op_types: set[str], *, has_order: bool) -> None:
        if unsaved := self._python.unsaved():
            _warn(
                f"its `{unsaved[0]}` changes between epochs, and a file can't hold that. Shuffle "
                "an array of indices instead."
            )
        elif self._python.dataset is not None or keras_epochs.is_repeatable(self._epochs):
            return
        elif not has_order:
            _warn(_UNSAVEABLE)
        elif any(map(resources.keeps_random_state, op_types)):
            _warn(
                "its functions draw random numbers. It will go on from the same example, but draw "
                "others. Use stateless ops with seeds from tf.data.Dataset.random, or put the "
                "random layers in the model."
            )

    def _note_start(self) -> None:
        if not keras_epochs.goes_on_with(self._epochs, self._iterator):
            self._start, self._iterator = (len(self._finished), self._python.snapshot()), None

    def _counted(self, turns: Turns) -> Iterator[Any]:
        self._note_start()
        self._turns, self._has_run_out = 0, True
        for turn in turns():
            self._turns, self._iterator = self._turns + 1, turn[-1]
            yield turn
        self._has_run_out = False

    def end_epoch(self) -> None:
        self._finished.append((self._turns, self._has_run_out))
        self._turns = 0
        self._note_start()

    def described(self) -> dict[str, Any]:
        iterator, now = None, self._python.snapshot()
        if self._iterator is not None and self._can_save_iterator:
            try:
                iterator = keras_epochs.state_of(self._iterator)
            except tf.errors.OpError as error:  # One of its stages has no way to be saved.
                self._can_save_iterator = False
                _warn(f"{_UNSAVEABLE} The error: {error.message}")
        return {
            "finished": self._finished,
            "turns": self._turns,
            "turn_size": self._epochs.steps_per_execution,
            "batches": self._epochs.data_adapter.num_batches,
            # Between two iterators, callbacks may have drawn since the start was noted.
            "start": (self._start[0], now) if self._iterator is None else self._start,
            "now": None if iterator is None else now,
            "shuffles": self._shuffles,
            "seed": self._seed,
            "iterator": iterator,
        }

    def fits(self, saved: Mapping[str, Any]) -> bool:
        """Whether the saved place means the same in this run's data."""
        own = self._epochs.data_adapter.num_batches, self._epochs.steps_per_execution
        has_iterator = saved["iterator"] is None or self._can_save_iterator
        return has_iterator and (saved["batches"], saved["turn_size"]) == own

    def go_back_to(self, saved: Mapping[str, Any], on_arrival: Callable[[Any], None]) -> None:
        """It happens as the first epoch begins. In mid-epoch, `on_arrival` gets the iterator."""
        if saved["iterator"] is not None and self._shuffles and saved["shuffles"] == self._shuffles:
            is_whole = keras_epochs.count_of_shuffles_in(saved["iterator"]) >= len(self._shuffles)
            saved = saved if is_whole else {**saved, "iterator": None}
        self._saved, self._on_arrival, self._seed = saved, on_arrival, saved["seed"]

    def _pass_over(self, saved: Mapping[str, Any]) -> None:
        """The batches of the turn that was just taken."""
        if saved["iterator"] is None and len(self._finished) >= saved["start"][0]:
            for _ in range(self._epochs.steps_per_execution):
                self._iterator.get_next_as_optional()

    def _restore_if_at_the_start(self, saved: Mapping[str, Any]) -> None:
        if saved["iterator"] is None and len(self._finished) == saved["start"][0]:
            self._python.restore(saved["start"][1])

    def _go_through_finished_epochs(self, turns: Turns, saved: Mapping[str, Any]) -> None:
        for count, has_run_out in saved["finished"]:
            self._restore_if_at_the_start(saved)
            is_read = saved["iterator"] is None and len(self._finished) >= saved["start"][0]
            idle = (
                contextlib.nullcontext() if is_read else keras_epochs.without_workers(self._epochs)
            )
            with idle, self._epochs.catch_stop_iteration():
                for _ in self._counted(turns):
                    self._pass_over(saved)
                    if self._turns >= count + (not has_run_out):
                        raise StopIteration  # As a step does that finds no batch.
            self.end_epoch()
        self._restore_if_at_the_start(saved)

    def _set_iterators_state(self, saved: Mapping[str, Any]) -> None:
        try:
            keras_epochs.set_state(self._iterator, saved["iterator"])
        except tf.errors.OpError:
            warnings.warn(
                "The dataset has other stages than when the backup was made, so it is read up to "
                "the backup's batch. If its order has changed, this epoch repeats some examples.",
                stacklevel=2,
            )
            earlier = sum(count for count, _ in saved["finished"][saved["start"][0] :])
            for _ in range((earlier + saved["turns"]) * self._epochs.steps_per_execution):
                self._iterator.get_next_as_optional()

    def _turns_of_an_epoch(self, turns: Turns) -> Iterator[Any]:
        saved, self._saved = self._saved, None
        if saved is None:
            return self._counted(turns)
        self._go_through_finished_epochs(turns, saved)
        own = self._counted(turns)
        with contextlib.suppress(StopIteration):
            for _ in range(saved["turns"]):
                next(own)
                self._pass_over(saved)
        if saved["iterator"] is not None and self._iterator is not None:
            self._set_iterators_state(saved)
            self._python.restore(saved["now"])
        if saved["turns"]:
            self._on_arrival(self._iterator)
        return own
