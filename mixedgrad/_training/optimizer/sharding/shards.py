"""Which values of a weight are a replica's, and the views through which it updates them."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._tf import distribution, keras_internals, views
from mixedgrad._training.gradients import is_overwritten

_ELEMENTWISE = (
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lion",
    "Nadam",
    "RMSprop",
    "SGD",
)
_MIRRORING = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy


def require_elementwise(optimizer: keras.optimizers.Optimizer) -> None:
    if type(optimizer) not in [getattr(keras.optimizers, name) for name in _ELEMENTWISE]:
        raise ValueError(
            "shard_state=True needs an optimizer that is known to update each value of a weight by "
            f"itself: Keras's {', '.join(_ELEMENTWISE)}. Received: {type(optimizer).__name__}, "
            "whose update may read a whole weight, of which a replica has only a share. Use one of "
            "those, or shard_state=False."
        )


@dataclasses.dataclass(frozen=True)
class Division:
    """A weight's values in order, in equal chunks. All replicas have the few that are left over.

    `ranks` has the place of each of this process's replicas among all `replicas`.
    """

    shape: tuple[int, ...]
    replicas: int
    ranks: Sequence[int]

    @property
    def chunk(self) -> int:
        return math.prod(self.shape) // self.replicas

    @property
    def length(self) -> int:
        """Of a share: a chunk, then what is left over."""
        return self.chunk + math.prod(self.shape) % self.replicas

    def _edges(self, local: int | None) -> tuple[int, int, int]:
        start = self.ranks[distribution.replica_index() if local is None else local] * self.chunk
        return start, start + self.chunk, self.replicas * self.chunk

    def share(self, whole: Any, local: int | None = None) -> tf.Tensor:
        """That of the replica that is running, or of this process's replica number `local`."""
        (start, stop, end), flat = self._edges(local), tf.reshape(whole, [-1])
        return tf.concat([flat[start:stop], flat[end:]], 0)

    def with_share(self, whole: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
        (start, stop, end), flat = self._edges(None), tf.reshape(whole, [-1])
        pieces = flat[:start], share[: self.chunk], flat[stop:end], share[self.chunk :]
        return tf.reshape(tf.concat(pieces, 0), self.shape)

    def joined(self, chunks: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
        """From every replica's chunk, and any one's share."""
        return tf.reshape(tf.concat([tf.reshape(chunks, [-1]), share[self.chunk :]], 0), self.shape)

    def places(self) -> tf.Tensor:
        """Where each value of the share lies in the whole."""
        start, _, end = self._edges(None)
        own = tf.range(self.length, dtype=tf.int64)
        return tf.where(own < self.chunk, own + start, own + (end - self.chunk))

    def share_of_gradient(self, gradient: Any) -> Any:
        """Slices stay apart, since Keras's optimizers square each before they add them."""
        if not isinstance(gradient, tf.IndexedSlices):
            return None if gradient is None else self.share(gradient)
        (start, stop, end), width = self._edges(None), math.prod(self.shape[1:])
        rows = tf.cast(gradient.indices, tf.int64)[:, None]
        places = tf.reshape(rows * width + tf.range(width, dtype=tf.int64), [-1])
        is_own = ((start <= places) & (places < stop)) | (places >= end)
        places -= tf.where(places < end, tf.cast(start, tf.int64), end - self.chunk)
        values = tf.reshape(gradient.values, [-1])
        return tf.IndexedSlices(
            tf.where(is_own, values, 0), tf.where(is_own, places, 0), tf.constant([self.length])
        )


class Shards:
    """The divisions of one optimizer's weights, and of the variables that it keeps for them."""

    def __init__(self, optimizer: keras.optimizers.Optimizer, variables: Sequence[Any]) -> None:
        self.strategy, self._optimizer = keras_internals.strategy_of(optimizer), optimizer
        _require_suitable(self.strategy, variables)
        ranks = self.strategy.experimental_local_results(
            self.strategy.experimental_distribute_values_from_function(
                lambda context: context.replica_id_in_sync_group
            )
        )
        self._divisions: dict[Any, Division] = {}
        self._views: dict[Any, Any] = {}
        self._traces: dict[Hashable, Any] = {}
        for variable in (each for each in variables if not is_overwritten(each)):
            division = Division(tuple(variable.shape), self.strategy.num_replicas_in_sync, ranks)
            self._divisions[self._key(variable)] = division
            self._views[self._key(variable)] = views.of_a_share(variable, division)

    def __reduce__(self) -> Any:
        raise TypeError("Sharded state can't be copied or pickled. Use mixedgrad.save_state.")

    def _key(self, variable: Any) -> Any:
        return keras_internals.variable_key(self._optimizer, variable)

    def division_of(self, variable: Any) -> Division | None:
        """For a weight, its view, a master or a slot. `None` if it is whole on each replica."""
        return self._divisions.get(self._key(variable))

    def views_of(self, variables: Sequence[Any]) -> list[Any]:
        return [self._views.get(self._key(each), each) for each in variables]

    def run_between_steps(self, key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """In a graph, where replicas can wait for each other. It is traced once for each `key`."""
        if key not in self._traces:
            self._traces[key] = tf.function(function, autograph=False).get_concrete_function(*args)
        return self._traces[key](*args)

    def note(self, variable: Any, like: Any) -> None:
        if (division := self.division_of(like)) is not None:
            self._divisions[self._key(variable)] = division

    @contextlib.contextmanager
    def noting_slots(self, optimizer: keras.optimizers.Optimizer) -> Iterator[None]:
        add = optimizer.add_variable_from_reference

        def noted(reference_variable: Any, *args: Any, **kwargs: Any) -> keras.Variable:
            self.note(slot := add(reference_variable, *args, **kwargs), reference_variable)
            return slot

        # A strategy refuses to place a slot beside a view. Every replica gets one in any case.
        anywhere = self.strategy.extended, "colocate_vars_with", contextlib.nullcontext
        with (
            keras_internals.shadowed(optimizer, "add_variable_from_reference", noted),
            keras_internals.shadowed(*anywhere),
        ):
            yield


def _require_suitable(strategy: tf.distribute.Strategy, variables: Sequence[Any]) -> None:
    if not (isinstance(strategy, _MIRRORING) and all(map(distribution.has_local_copy, variables))):
        raise ValueError(
            "shard_state=True needs each replica to have its own copy of every weight. Received: "
            f"{type(strategy).__name__}, or weights from outside its scope. Build the model and "
            "the optimizer under MirroredStrategy or MultiWorkerMirroredStrategy."
        )
    for variable in (each for each in variables if each.constraint is not None):
        raise ValueError(
            "shard_state=True needs weights without constraints, which may read a whole weight. "
            f"Received: one on {getattr(variable, 'path', variable.name)}. Remove it, or use "
            "shard_state=False."
        )
