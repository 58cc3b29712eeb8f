"""`LossScaleOptimizer`."""

import contextlib
import dataclasses
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._checks import require, require_flags
from mixedgrad._dtypes import widen
from mixedgrad._notices import warn_once
from mixedgrad._tape.tape_options import OPTIMIZERS_NAMES
from mixedgrad._tf import graphs, keras_internals
from mixedgrad._tf.runtime import converted, key_of, unconverted
from mixedgrad._training import gradients
from mixedgrad._training.guard import guard, scale_use
from mixedgrad._training.guard.ledger import BAD_LOSS, code_if
from mixedgrad._training.guard.spikes import Spikes
from mixedgrad._training.guard.tallies import COUNTERS, Tally
from mixedgrad._training.optimizer import masters, option_checks, part_counts, rounding, saved_state
from mixedgrad._training.optimizer.forwarding import InnerOption, WithExtras, belongs_to_inner
from mixedgrad._training.optimizer.sharding import sharded_update, whole_state
from mixedgrad._training.optimizer.sharding.shards import Shards, require_elementwise
from mixedgrad._training.optimizer.update import Update

_OPTIONS = ("name", *OPTIMIZERS_NAMES)
_CHANGEABLE = set(OPTIMIZERS_NAMES) - {"master_weights", "shard_state"}
_TRACED_OPTIONS = _CHANGEABLE - {"max_consecutive_skips"}  # A traced step holds these as constants.


class _Pending(threading.local):
    """What a replica's next `apply` should know of the calls that came before it."""

    def __init__(self) -> None:
        self.losses: list[tf.Tensor] = []
        self.scaled: set[int] | None = None  # The keys of what `get_unscaled_gradients` was given.
        self.apply_inner: Callable[..., None] | None = None  # If not the inner one's `apply`.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class _Traces(weakref.WeakSet[tf.Graph]):
    """The graphs, outside any guarded step, that hold an `apply`. A copy has none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def _keys(grads: Sequence[Any]) -> set[int]:
    return {key_of(each) for each in map(gradients.values_of, grads) if isinstance(each, tf.Tensor)}


@keras.saving.register_keras_serializable("mixedgrad")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Wraps any Keras optimizer: scales the loss, and skips steps that aren't finite.

    A step is skipped if the loss, or the gradients' squared norm after unscaling and summing over
    replicas, is inf or NaN. Variables that are themselves float16 or bfloat16 are updated through
    float32 master copies. The inner optimizer's attributes and methods work through the wrapper.

    Examples:
        >>> optimizer = LossScaleOptimizer(keras.optimizers.SGD(0.5))
        >>> w = keras.Variable(1.0)
        >>> with mixedgrad.GradientTape() as tape:
        ...     loss = optimizer.scale_loss(w * w)
        >>> optimizer.apply(tape.gradient(loss, [w]), [w])
        >>> float(w.numpy())
        0.0

    Args:
        inner_optimizer: The optimizer that makes the updates.
        initial_scale: The loss scale to start from.
        dynamic_growth_steps: The scale doubles after this many good steps in a row.
        dynamic: If false, the scale is fixed. Bad steps are still skipped.
        min_scale: The scale's floor. An `initial_scale` below it is the floor instead.
        max_scale: The scale's ceiling. An `initial_scale` above it is the ceiling instead.
        hysteresis: The scale halves only once this many steps were skipped since it last grew.
        max_consecutive_skips: An attached `fit` raises `FloatingPointError` after this many
            skips in a row. `None` lifts the limit.
        spike_factor: If set, a step is also skipped when the gradients' global norm is over this
            many times the recent typical one. 10 is a good start. `fit` then logs `gradient_norm`.
        master_weights: If false, bfloat16 variables get no master copy, and their slots are
            bfloat16 too. Updates are computed in float32 and rounded stochastically.
        shard_state: If true, each replica of a mirrored strategy keeps and updates only its share
            of the slots and master weights. On one device it changes nothing.
        name: The optimizer's name.

    Attributes:
        dynamic_scale: A variable: the present scale.
        skipped_steps: A variable: the number of steps skipped so far.
        consecutive_skips: A variable: the number skipped since the last good one.
        gradient_norm: With `spike_factor`, a variable: the last step's unscaled global norm.
    """

    built: bool
    # Whether a guarded step's gradients carry the scale. `None` until one has run.
    _step_scales: bool | None = None
    _shards: Shards | None = None
    _revision = 0  # Counts the changes of `_TRACED_OPTIONS`.
    inner_optimizer: keras.optimizers.Optimizer

    clipnorm = InnerOption()
    clipvalue = InnerOption()
    ema_momentum = InnerOption()
    ema_overwrite_frequency = InnerOption()
    global_clipnorm = InnerOption()
    gradient_accumulation_steps = InnerOption()
    use_ema = InnerOption()
    weight_decay = InnerOption()
    _learning_rate = InnerOption()  # The only way to a schedule, so programs do use it.

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        initial_scale: float = 2**15,
        dynamic_growth_steps: int = 2000,
        *,
        dynamic: bool = True,
        min_scale: float = 1.0,
        max_scale: float = 2**24,
        hysteresis: int = 1,
        max_consecutive_skips: int | None = 100,
        spike_factor: float | None = None,
        master_weights: bool = True,
        shard_state: bool = False,
        name: str | None = None,
    ) -> None:
        option_checks.require_plain(inner_optimizer)
        option_checks.require_valid(
            {"initial_scale": initial_scale, "min_scale": min_scale, "max_scale": max_scale}
            | {"dynamic": dynamic, "dynamic_growth_steps": dynamic_growth_steps}
            | {"hysteresis": hysteresis, "max_consecutive_skips": max_consecutive_skips}
            | {"spike_factor": spike_factor}
        )
        require(master_weights in (True, False), "be True or False", master_weights=master_weights)
        require_flags(shard_state=shard_state)
        if shard_state:
            require_elementwise(inner_optimizer)

        super().__init__(inner_optimizer, float(initial_scale), dynamic_growth_steps, name=name)
        self.dynamic, self.hysteresis = bool(dynamic), hysteresis
        self.min_scale, self.max_scale = float(min_scale), float(max_scale)
        self.max_consecutive_skips = max_consecutive_skips
        self._master_weights, self._shard_state = bool(master_weights), bool(shard_state)
        self._create_own_variables()
        self._loss_was_scaled = False
        self._calls_overrides = True
        self._spikes: Spikes | None = None
        self.spike_factor = spike_factor
        for attribute, value in (("_pending", _Pending()), ("_master_of", {}), ("_unloaded", None)):
            keras_internals.set_untracked(self, attribute, value)
        keras_internals.set_untracked(self, "_own_traces", _Traces())
        part_counts.of(self)  # Before any loading.
        self._forwards = True

    def __getattr__(self, name: str) -> Any:
        if not belongs_to_inner(self, name):
            return object.__getattribute__(self, name)
        value = getattr(self.inner_optimizer, name)
        if not (inspect.ismethod(value) and self._master_of) or self._shards is not None:
            return value
        return functools.wraps(value)(masters_in_step(self)(value))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CHANGEABLE and vars(self).get("_forwards"):
            self._note_change(name, value)
        if not name.startswith("_") and belongs_to_inner(self, name):
            setattr(self.inner_optimizer, name, value)
        elif name == "spike_factor":
            self._set_spike_factor(value)
        else:
            super().__setattr__(name, value)

    def _note_change(self, name: str, value: Any) -> None:
        """An attached model traces its step again. Nobody does that for other traces."""
        present = {each: getattr(self, each) for each in _CHANGEABLE}
        option_checks.require_valid(present | {name: value})
        if name not in _TRACED_OPTIONS or value == present[name]:
            return
        self._revision += 1
        if self._own_traces:
            warn_once(
                f"{name} was changed after a step was traced, and that trace keeps the old value. "
                "Make the tf.function again, or compile the model again. An attached model needs "
                "neither."
            )

    @property
    def master_weights(self) -> bool:
        """Fixed when the optimizer is made, since it decides what the slots are."""
        return self._master_weights

    @property
    def shard_state(self) -> bool:
        """Fixed when the optimizer is made, as `master_weights` is."""
        return self._shard_state

    @property
    def initial_scale(self) -> float:
        if (step := guard.CURRENT.value) is not None:
            step.note_initial_scale_read()
        return self._initial_scale

    @initial_scale.setter
    def initial_scale(self, scale: float) -> None:
        self._initial_scale = scale

    @property
    def loss_scale_factor(self) -> float | None:
        """A fixed scale, which is what a plain optimizer's factor becomes."""
        fixed = not self.dynamic and self.initial_scale != 1
        return self.initial_scale if fixed else self.inner_optimizer.loss_scale_factor

    @loss_scale_factor.setter
    def loss_scale_factor(self, factor: float | None) -> None:
        if vars(self).get("_forwards") and self._calls_overrides:
            self.inner_optimizer.loss_scale_factor = factor

    def _set_spike_factor(self, factor: float | None) -> None:
        keras_internals.set_untracked(self, "spike_factor", factor and float(factor))
        if factor is None or self._spikes is not None:
            return

        @keras_internals.untracked
        def add_variable(name: str, shape: tuple[int, ...]) -> keras.Variable:
            return self.add_variable(shape, "zeros", "float32", "none", name=name)

        with tf.init_scope(), keras_internals.strategy_of(self).scope():
            self._spikes = Spikes(add_variable)
        # As attributes, `tf.train.Checkpoint` finds them.
        for name, variable in self._spikes.state.items():
            setattr(self, name, variable)
        self.gradient_norm = self._spikes.last_norm

    @keras_internals.untracked
    def _create_own_variables(self) -> None:
        with tf.init_scope():
            scale = keras.initializers.Constant(self.initial_scale)
            self.dynamic_scale = self.add_variable(
                (), scale, "float32", "none", name="dynamic_scale"
            )
            for name in COUNTERS:
                setattr(self, name, self.add_variable((), "zeros", "int", "none", name=name))

    def build(self, var_list: Sequence[Any]) -> None:
        """Creates the inner optimizer's slots and any master weights."""
        if self.built:
            return
        variables, inner = list(var_list), self.inner_optimizer
        if not self.master_weights:
            rounding.require_suitable(variables)
        shards = None
        if self.shard_state and keras_internals.strategy_of(inner).num_replicas_in_sync > 1:
            shards = Shards(inner, variables)
        seen = variables if shards is None else shards.views_of(variables)
        mastered = list(filter(masters.needs_master, seen)) if self.master_weights else []
        if inner.built and (mastered or shards):
            self._restart_inner()
            inner = self.inner_optimizer
        created = []
        for variable in mastered:
            created.append(masters.create(variable, inner))
            self._master_of[keras_internals.variable_key(inner, variable)] = created[-1]
            if shards is not None:
                shards.note(created[-1], variable)
        self._masters = created
        if not inner.built:
            # Orbax loads by path, so the slots' paths mustn't depend on who builds them.
            with (
                tf.init_scope(),
                keras.name_scope(inner.name, override_parent=""),
                contextlib.nullcontext() if shards is None else shards.noting_slots(inner),
            ):
                inner.build(masters.or_selves(self._master_of, inner, seen))
            inner.built = True
        if shards is not None:
            keras_internals.set_untracked(self, "_shards", shards)
            self._refusal = whole_state.CheckpointRefusal()
        keras_internals.set_built_variables(self, variables)
        self.built = True
        unloaded = self._unloaded
        if unloaded is not None:
            keras_internals.set_untracked(self, "_unloaded", None)
            with tf.init_scope():
                saved_state.restore_if_it_fits(self._state(), unloaded, inner)

    def _restart_inner(self) -> None:
        """An inner optimizer that is already built has whole or half slots: carry them over."""
        old = self.inner_optimizer
        if self._unloaded is None:
            with tf.init_scope():
                # Before its first step it has nothing to carry, and a `fit` that raised may have
                # left its slots half made.
                stepped = keras_internals.raw_iterations(old).numpy() > 0
                values = [variable.numpy() for variable in old.variables] if stepped else []
            state = saved_state.State({}, values)
            keras_internals.set_untracked(self, "_unloaded", state)
        self.inner_optimizer = keras_internals.unbuilt_copy(old)
        part_counts.hand_over(old, self.inner_optimizer)

    @unconverted
    def scale_loss(self, loss: Any) -> tf.Tensor:
        """The loss times the scale, in float32 or wider. Differentiate this, then `apply`."""
        loss = widen(tf.convert_to_tensor(loss))
        if self._calls_overrides:
            loss = self.inner_optimizer.scale_loss(loss)
        self._loss_was_scaled = True
        if guard.CURRENT.value is None:
            self._step_scales = None
        self._pending.losses[:] = [loss]
        scale = tf.cast(self.dynamic_scale.value, loss.dtype)
        if graphs.under_xla() and tf.distribute.has_strategy():
            # `apply` will run outside this function, and can learn of a bad loss only this way.
            scale = tf.where(tf.math.is_finite(loss), scale, float("nan"))
        return loss * scale

    def get_scaled_loss(self, loss: Any) -> tf.Tensor:
        """Keras 2's name for `scale_loss`."""
        return self.scale_loss(loss)

    @unconverted
    def get_unscaled_gradients(self, grads: Sequence[Any]) -> list[Any]:
        """Divides out the scale, as in Keras 2. The next `apply` then doesn't do it again."""
        self._pending.scaled = (self._pending.scaled or set()) | _keys(grads)
        self._judge_scaling(grads)
        return list(map(self._divider(), grads)) if self._scales else list(grads)

    def _judge_scaling(self, grads: Sequence[Any], variables: Sequence[Any] = ()) -> None:
        """A step that has scaled once goes on doing so: it may keep gradients for a later one."""
        step = guard.CURRENT.value
        if step is None or self._step_scales:
            return
        called = self._loss_was_scaled
        scaled, certain = step.judge_scaling(tally_of(self), grads, variables, called=called)
        self._step_scales = scaled or (called and not certain)
        if not (certain or called) and (self.dynamic or self._initial_scale != 1):
            warn_once(scale_use.DOUBT.format("does" if scaled else "doesn't"))

    @property
    def _scales(self) -> bool:
        """False if a guarded step takes no notice of a dynamic scale, which is then left out."""
        return self._step_scales is not False or not self.dynamic

    def _divider(self) -> Callable[[Any], Any]:
        """The function that divides one gradient by the scale."""
        factor = functools.cache(lambda dtype: tf.cast(1 / self.dynamic_scale.value, dtype))

        def divided(gradient: Any) -> Any:
            if gradient is None:
                return None
            if isinstance(gradient, tf.IndexedSlices):
                values = divided(gradient.values)
                return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
            gradient = widen(tf.convert_to_tensor(gradient))
            return gradient * factor(gradient.dtype)

        return divided

    @unconverted
    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> keras.Variable:
        """`apply`, for pairs of a gradient and its variable. Returns the step count."""
        pairs = list(grads_and_vars)

        def apply_inner(grads: Sequence[Any], variables: Sequence[Any]) -> None:
            pairs = list(zip(grads, variables, strict=True))
            converted(self.inner_optimizer.apply_gradients)(pairs, *args, **kwargs)

        # Through `apply`, which a subclass may override.
        self._pending.apply_inner = apply_inner if self._calls_overrides else None
        try:
            self.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])
        finally:
            self._pending.apply_inner = None
        return keras_internals.raw_iterations(self.inner_optimizer)

    @unconverted
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """Unscales the gradients and updates the variables, or skips the step."""
        if not len(grads):
            return
        variables, step = self._variables_for(grads, trainable_variables), guard.CURRENT.value
        self._judge_scaling(grads, variables)
        if not self.built:
            unheard = contextlib.nullcontext() if step is None else step.journal.paused()
            with unheard:
                self.build(variables)
        if step is not None:
            step.adopt(tally_of(self))
            step = step if step.journal.is_within_reach() else None
        if step is None and not tf.executing_eagerly():
            self._own_traces.add(graphs.outside_control_flow(graphs.current_graph()))
        apply_inner = self._pending.apply_inner or self.inner_optimizer.apply
        unscaled = self._unscaler(grads, variables, step)
        if tf.distribute.has_strategy():  # Before they are summed, which this does in float32.
            grads, unscaled = unscaled(grads), list
        options = apply_inner, unscaled, part_counts.CARRY.value, self._shards
        update = functools.partial(
            Update(tally_of(self), variables, self._master_of, *options).run, grads
        )
        if step is None:
            update(code_if(~self._loss_is_finite(), BAD_LOSS))
        else:
            cause = step.cause_so_far(self._loss_is_finite())
            step.run_update(tally_of(self), variables, lambda: update(cause))

    def _variables_for(self, grads: Sequence[Any], given: Sequence[Any] | None) -> list[Any]:
        variables = keras_internals.built_variables(self) if given is None else list(given)
        if len(variables) != len(grads):
            raise ValueError(
                f"apply needs one gradient for each variable. Received: {len(grads)} gradients "
                f"for {len(variables)} variables. Pass the variables too, or call build() first."
            )
        return variables

    def _loss_is_finite(self) -> tf.Tensor:
        losses, self._pending.losses = self._pending.losses, []
        usable = filter(graphs.is_in_scope, losses)
        return tf.reduce_all([True, *(tf.reduce_all(tf.math.is_finite(x)) for x in usable)])

    def _unscaler(
        self, grads: Sequence[Any], variables: Sequence[Any], step: guard.Guard | None
    ) -> Callable[[Sequence[Any]], list[Any]]:
        """The function that gives the true gradients from these."""
        scaled, self._pending.scaled = self._pending.scaled, None
        # Someone who unscaled only to look at the gradients passes the scaled ones here.
        if not self._scales or (scaled is not None and scaled.isdisjoint(_keys(grads))):
            return list
        if self.dynamic or self._initial_scale != 1:
            if not (self._loss_was_scaled if self._step_scales is None else self._step_scales):
                warn_once(
                    "LossScaleOptimizer divides gradients by its scale, but scale_loss was never "
                    f"called, so updates are about {self._initial_scale:g} times too small. "
                    "Differentiate optimizer.scale_loss(loss), computed inside the tape. To clip "
                    "or otherwise use the gradients, take get_unscaled_gradients of them first."
                )
            if step is not None:
                step.look_for_clipping(grads, variables, tally_of(self).scale())
        return functools.partial(self._unscaled, variables)

    def _unscaled(self, variables: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
        divided, pairs = self._divider(), zip(grads, variables, strict=True)
        return [each if gradients.is_overwritten(v) else divided(each) for each, v in pairs]

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """As on the inner optimizer."""
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Overwrites the variables with their moving averages, if `use_ema` is set."""
        if self._shards is not None:
            if self.inner_optimizer.use_ema:
                with_each_share(self, sharded_update.take_average)
        elif self.inner_optimizer.built:
            updated = masters.or_selves(self._master_of, self.inner_optimizer, var_list)
            with masters_in_step(self):
                self.inner_optimizer.finalize_variable_values(updated)

    def _own_variables(self) -> dict[str, keras.Variable]:
        own = {name: getattr(self, name) for name in ("dynamic_scale", *COUNTERS)}
        return own | ({} if self._spikes is None else self._spikes.state)

    def _state(self) -> saved_state.State:
        held = self.inner_optimizer.variables, list(self._master_of.values())
        whole = (whole_state.whole(self._shards, each) for each in held)
        return saved_state.State(self._own_variables(), *whole)

    @property
    def variables(self) -> list[keras.Variable]:
        own, inner = self._own_variables().values(), self.inner_optimizer.variables
        return [*own, *self._master_of.values(), *inner]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Assigns a value to each of `variables`, or to each of the inner optimizer's."""
        state = self._state()
        if len(weights) == len(state.inner):
            state = saved_state.State({}, state.inner)
        own, end = len(state.own), len(state.own) + len(state.masters)
        given = saved_state.State(
            dict(zip(state.own, weights, strict=False)), weights[end:], weights[own:end]
        )
        saved_state.assign(saved_state.assignments(state, given, self.inner_optimizer))

    def save_own_variables(self, store: Any) -> None:
        saved_state.write(store, self._unloaded or self._state())

    def _without_fixed_scale(self, saved: saved_state.State) -> saved_state.State:
        """A fixed scale is an option, not state."""
        own = {k: v for k, v in saved.own.items() if self.dynamic or k != "dynamic_scale"}
        return dataclasses.replace(saved, own=own)

    def load_own_variables(self, store: Any) -> None:
        saved = self._without_fixed_scale(saved_state.read(store))
        if self.built:
            saved_state.restore_if_it_fits(self._state(), saved, self.inner_optimizer)
            return
        # The slots don't exist yet, so the rest waits for `build`.
        saved_state.assign(assignments_for(self, saved_state.State(saved.own, [])))
        keras_internals.set_untracked(self, "_unloaded", saved)

    def __dir__(self) -> list[str]:
        # Keras saves whatever `dir` leads it to. The inner optimizer is in our own entry already,
        # and loading it apart would drop its state whenever it isn't built.
        return [name for name in super().__dir__() if name != "inner_optimizer"]

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.inner_optimizer)
        own = {"inner_optimizer": inner} | {name: getattr(self, name) for name in _OPTIONS}
        if not self.shard_state:  # Releases without the option can then read the config.
            del own["shard_state"]
        return WithExtras(own, {"shard_state": False} | inner["config"])

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Any = None
    ) -> "LossScaleOptimizer":
        return super().from_config(dict(config), custom_objects)


def tally_of(optimizer: LossScaleOptimizer) -> Tally:
    spikes = None if optimizer.spike_factor is None else optimizer._spikes
    return Tally(optimizer, spikes, optimizer._scales)


def assignments_for(
    optimizer: LossScaleOptimizer, saved: saved_state.State
) -> saved_state.Assignments:
    saved = optimizer._without_fixed_scale(saved)
    return saved_state.assignments(optimizer._state(), saved, optimizer.inner_optimizer)


def waiting_for_build(optimizer: keras.optimizers.Optimizer) -> saved_state.State | None:
    """State that was loaded before there were slots for it."""
    return optimizer._unloaded if isinstance(optimizer, LossScaleOptimizer) else None


def revision_of(optimizer: keras.optimizers.Optimizer) -> int:
    """A number that changes whenever an option does that a trace holds as a constant."""
    return optimizer._revision if isinstance(optimizer, LossScaleOptimizer) else 0


def bypass_inner_overrides(optimizer: LossScaleOptimizer) -> None:
    """As Keras's wrapper does, which calls neither `apply_gradients` nor `scale_loss` inside it."""
    optimizer._calls_overrides = False


@contextlib.contextmanager
def masters_in_step(optimizer: LossScaleOptimizer) -> Iterator[None]:
    """For code that changes the inner optimizer's variables, and takes them for the model's."""
    variables = keras_internals.built_variables(optimizer)
    with masters.in_step(optimizer._master_of, optimizer.inner_optimizer, variables):
        yield


def masters_of(optimizer: keras.optimizers.Optimizer) -> masters.Masters:
    return optimizer._master_of if isinstance(optimizer, LossScaleOptimizer) else {}


def is_sharded(optimizer: Any) -> bool:
    return isinstance(optimizer, LossScaleOptimizer) and optimizer._shards is not None


def with_each_share(optimizer: LossScaleOptimizer, change: Callable[[Any, Any], None]) -> None:
    """Calls `change` on every replica, with its share of each weight and of its moving average."""
    assert optimizer._shards is not None
    inner, variables = optimizer.inner_optimizer, keras_internals.built_variables(optimizer)
    sharded_update.between_steps(optimizer._shards, optimizer._master_of, inner, variables, change)
