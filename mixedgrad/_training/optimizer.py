"""`LossScaleOptimizer`."""

import dataclasses
import numbers
import threading
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._notices import warn_once
from mixedgrad._tf import graphs, keras_internals
from mixedgrad._tf.runtime import key_of, unconverted
from mixedgrad._training import journal, masters, replicas, saved_state

_COUNTERS = ("step_counter", "skipped_steps", "consecutive_skips", "overflows")
_OPTIONS = (
    *("name", "initial_scale", "dynamic_growth_steps", "dynamic"),
    *("min_scale", "max_scale", "hysteresis", "max_consecutive_skips"),
)


class _InnerOption:
    """An option that lives on the inner optimizer, and is read and set through the wrapper."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type) -> Any:
        return self if wrapper is None else getattr(wrapper.inner_optimizer, self._name)

    def __set__(self, wrapper: Any, value: Any) -> None:
        if hasattr(wrapper, "inner_optimizer"):  # Not the defaults that Keras's constructor sets.
            setattr(wrapper.inner_optimizer, self._name, value)


class _Pending(threading.local):
    """What a replica's next `apply` should know of the calls that came before it."""

    def __init__(self) -> None:
        self.losses: list[tf.Tensor] = []
        self.scaled: set[int] | None = None  # The keys of what `get_unscaled_gradients` was given.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def _require(condition: bool, name: str, requirement: str, value: Any) -> None:
    if not condition:
        raise ValueError(f"`{name}` must be {requirement}. Received: {name}={value!r}.")


def _values(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _keys(gradients: Sequence[Any]) -> set[int]:
    return {key_of(each) for each in map(_values, gradients) if isinstance(each, tf.Tensor)}


@keras.saving.register_keras_serializable("mixedgrad")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Wraps any Keras optimizer: scales the loss, and skips steps that aren't finite.

    A step is skipped if the loss, or the squared norm of a gradient after unscaling and summing
    over replicas, is inf or NaN. Variables that are themselves float16 or bfloat16 are updated
    through float32 master copies.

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
        name: The optimizer's name.

    Attributes:
        dynamic_scale: A variable: the present scale.
        skipped_steps: A variable: the number of steps skipped so far.
        consecutive_skips: A variable: the number skipped since the last good one.
    """

    built: bool
    inner_optimizer: keras.optimizers.Optimizer

    clipnorm = _InnerOption()
    clipvalue = _InnerOption()
    ema_momentum = _InnerOption()
    ema_overwrite_frequency = _InnerOption()
    global_clipnorm = _InnerOption()
    gradient_accumulation_steps = _InnerOption()
    use_ema = _InnerOption()
    weight_decay = _InnerOption()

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
        name: str | None = None,
    ) -> None:
        plain = isinstance(inner_optimizer, keras.optimizers.Optimizer) and not isinstance(
            inner_optimizer, keras.optimizers.LossScaleOptimizer
        )
        _require(
            plain, "inner_optimizer", "a Keras optimizer that isn't wrapped yet", inner_optimizer
        )
        scales = {"initial_scale": initial_scale, "min_scale": min_scale, "max_scale": max_scale}
        for key, scale in scales.items():
            valid = isinstance(scale, numbers.Real) and 2**-126 <= scale <= 2**126
            _require(valid, key, "a positive number that float32 can hold", scale)
        _require(min_scale <= max_scale, "min_scale", f"at most max_scale={max_scale}", min_scale)
        counts = {"dynamic_growth_steps": dynamic_growth_steps, "hysteresis": hysteresis}
        if max_consecutive_skips is not None:
            counts["max_consecutive_skips"] = max_consecutive_skips
        for key, count in counts.items():
            _require(
                isinstance(count, numbers.Integral) and count >= 1,
                key,
                "an integer of at least 1",
                count,
            )

        super().__init__(inner_optimizer, float(initial_scale), dynamic_growth_steps, name=name)
        self.dynamic, self.hysteresis = bool(dynamic), hysteresis
        self.min_scale, self.max_scale = float(min_scale), float(max_scale)
        self.max_consecutive_skips = max_consecutive_skips
        self._create_own_variables()
        self._loss_was_scaled = False
        for attribute, value in (("_pending", _Pending()), ("_master_of", {}), ("_unloaded", None)):
            keras_internals.set_untracked(self, attribute, value)

    @keras_internals.untracked
    def _create_own_variables(self) -> None:
        with tf.init_scope():
            scale = keras.initializers.Constant(self.initial_scale)
            self.dynamic_scale = self.add_variable(
                (), scale, "float32", "none", name="dynamic_scale"
            )
            for name in _COUNTERS:
                setattr(self, name, self.add_variable((), "zeros", "int", "none", name=name))

    def build(self, var_list: Sequence[Any]) -> None:
        """Creates the inner optimizer's slots and any master weights."""
        if self.built:
            return
        variables, inner = list(var_list), self.inner_optimizer
        if inner.built and any(map(masters.needs_master, variables)):
            self._restart_inner_on_masters()
            inner = self.inner_optimizer
        created = []
        for variable in filter(masters.needs_master, variables):
            created.append(masters.create(variable, inner))
            self._master_of[keras_internals.variable_key(inner, variable)] = created[-1]
        self._masters = created
        if not inner.built:
            with keras.name_scope(inner.name):
                inner.build(self._updated(variables))
            inner.built = True
        keras_internals.set_built_variables(self, variables)
        self.built = True
        unloaded = self._unloaded
        if unloaded is not None:
            keras_internals.set_untracked(self, "_unloaded", None)
            with tf.init_scope():
                saved_state.restore(self._state(), unloaded, inner)

    def _restart_inner_on_masters(self) -> None:
        """An inner optimizer that is already built has half-precision slots: carry them over."""
        old = self.inner_optimizer
        if self._unloaded is None:
            with tf.init_scope():
                state = saved_state.State({}, [variable.numpy() for variable in old.variables])
            keras_internals.set_untracked(self, "_unloaded", state)
        self.inner_optimizer = keras_internals.unbuilt_copy(old)

    def _updated(self, variables: Sequence[Any]) -> list[Any]:
        """What the inner optimizer updates for each variable: its master, or itself."""
        keys = (keras_internals.variable_key(self.inner_optimizer, v) for v in variables)
        return [self._master_of.get(key, v) for key, v in zip(keys, variables, strict=True)]

    def _master_pairs(self, variables: Sequence[Any]) -> list[tuple[Any, keras.Variable]]:
        pairs = zip(variables, self._updated(variables), strict=True)
        return [(variable, master) for variable, master in pairs if master is not variable]

    @unconverted
    def scale_loss(self, loss: Any) -> tf.Tensor:
        """The loss times the scale, in float32 or wider. Differentiate this, then `apply`."""
        loss = widen(tf.convert_to_tensor(loss))
        self._loss_was_scaled = True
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
        return [self._unscale(gradient) for gradient in grads]

    def _unscale(self, gradient: Any) -> Any:
        if gradient is None:
            return None
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(
                self._unscale(gradient.values), gradient.indices, gradient.dense_shape
            )
        gradient = widen(tf.convert_to_tensor(gradient))
        return gradient * tf.cast(1 / self.dynamic_scale.value, gradient.dtype)

    @unconverted
    def apply_gradients(self, grads_and_vars: Any) -> keras.Variable:
        """`apply`, for pairs of a gradient and its variable. Returns the step count."""
        pairs = list(grads_and_vars)
        self.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])
        return keras_internals.raw_iterations(self.inner_optimizer)

    @unconverted
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """Unscales the gradients and updates the variables, or skips the step."""
        if not len(grads):
            return
        variables = self._variables_for(grads, trainable_variables)
        step = journal.current()
        with journal.writing_to(None):
            if not self.built:
                with keras.name_scope(self.name):
                    self.build(variables)
            if step is not None and step.covers_updates:
                step.note([*variables, *self.inner_optimizer.variables, *self._masters])
            healthy = self._loss_is_finite() & (True if step is None else step.state_is_finite())
            applied = replicas.update_together(
                lambda summed, agreed: self._update(summed, variables, agreed),
                self._true_gradients(grads, variables),
                variables,
                [self.dynamic_scale, keras_internals.raw_iterations(self.inner_optimizer)],
                healthy,
            )
        if step is not None:
            step.add_verdict(applied)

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
        # A loss from another graph, such as a finished loop's body, is out of reach.
        here = [] if tf.executing_eagerly() else graphs.enclosing_graphs(graphs.current_graph())
        usable = [x for x in losses if (x.graph in here if tf.is_symbolic_tensor(x) else not here)]
        return tf.reduce_all([True, *(tf.reduce_all(tf.math.is_finite(x)) for x in usable)])

    def _true_gradients(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        scaled, self._pending.scaled = self._pending.scaled, None
        # Someone who unscaled only to look at the gradients passes the scaled ones here.
        unscaled = scaled is not None and scaled.isdisjoint(_keys(grads))
        if not self._loss_was_scaled and (self.dynamic or self.initial_scale != 1):
            warn_once(
                "LossScaleOptimizer divides gradients by its scale, but scale_loss was never "
                f"called, so updates are about {self.initial_scale:g} times too small. "
                "Differentiate optimizer.scale_loss(loss), computed inside the tape."
            )
        return [
            gradient
            if unscaled or getattr(variable, "overwrite_with_gradient", False)
            else self._unscale(gradient)
            for gradient, variable in zip(grads, variables, strict=True)
        ]

    def _is_usable(self, gradient: Any) -> tf.Tensor:
        values = widen(tf.convert_to_tensor(_values(gradient)))
        values = tf.abs(values) if values.dtype.is_complex else values
        if self.clipvalue:
            return tf.reduce_all(tf.math.is_finite(values))
        # A finite gradient whose square overflows would leave Adam's second moment inf for good.
        return tf.math.is_finite(tf.nn.l2_loss(values))

    def _update(self, grads: Sequence[Any], variables: list[Any], healthy: tf.Tensor) -> tf.Tensor:
        good = tf.reduce_all([healthy, *(self._is_usable(g) for g in grads if g is not None)])
        pairs = self._master_pairs(variables)

        def step() -> None:
            masters.refresh(pairs)
            self.inner_optimizer.apply(list(map(widen, grads)), self._updated(variables))
            masters.publish(pairs)

        tf.cond(good, step, lambda: None)
        self._adapt_scale(good)
        return good

    def _adapt_scale(self, good: tf.Tensor) -> None:
        skipped = tf.cast(~good, self.skipped_steps.dtype)
        self.skipped_steps.assign(self.skipped_steps.value + skipped)
        self.consecutive_skips.assign((self.consecutive_skips.value + 1) * skipped)
        if not self.dynamic:
            return
        streak = (self.step_counter.value + 1) * (1 - skipped)
        overflows = tf.minimum(self.overflows.value + skipped, self.hysteresis)
        grow = streak >= self.dynamic_growth_steps
        factor = tf.where(grow, 2.0, tf.where(~good & (overflows >= self.hysteresis), 0.5, 1.0))
        floor = min(self.min_scale, self.initial_scale)
        ceiling = max(self.max_scale, self.initial_scale)
        self.dynamic_scale.assign(
            tf.clip_by_value(self.dynamic_scale.value * factor, floor, ceiling)
        )
        kept = tf.cast(~grow, streak.dtype)
        self.step_counter.assign(streak * kept)
        self.overflows.assign(overflows * kept)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """As on the inner optimizer."""
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Overwrites the variables with their moving averages, if `use_ema` is set."""
        if self.built and self.use_ema:
            self.inner_optimizer.finalize_variable_values(self._updated(var_list))
            masters.publish(self._master_pairs(var_list))

    def _state(self) -> saved_state.State:
        own = {name: getattr(self, name) for name in ("dynamic_scale", *_COUNTERS)}
        return saved_state.State(
            own, self.inner_optimizer.variables, list(self._master_of.values())
        )

    @property
    def variables(self) -> list[keras.Variable]:
        state = self._state()
        return [*state.own.values(), *state.masters, *state.inner]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Assigns a value to each of `variables`."""
        state = self._state()
        own, end = len(state.own), len(state.own) + len(state.masters)
        given = saved_state.State(
            dict(zip(state.own, weights, strict=False)), weights[end:], weights[own:end]
        )
        saved_state.restore(state, given, self.inner_optimizer)

    def save_own_variables(self, store: Any) -> None:
        saved_state.write(store, self._unloaded or self._state())

    def load_own_variables(self, store: Any) -> None:
        saved = saved_state.read(store)
        if not self.dynamic:  # A fixed scale is an option, not state.
            own = {name: value for name, value in saved.own.items() if name != "dynamic_scale"}
            saved = dataclasses.replace(saved, own=own)
        if self.built:
            saved_state.restore(self._state(), saved, self.inner_optimizer)
            return
        # The slots don't exist yet, so the rest waits for `build`.
        saved_state.restore(self._state(), saved_state.State(saved.own, []), self.inner_optimizer)
        keras_internals.set_untracked(self, "_unloaded", saved)

    def __dir__(self) -> list[str]:
        # Keras saves whatever `dir` leads it to. The inner optimizer is in our own entry already,
        # and loading it apart would drop its state whenever it isn't built.
        return [name for name in super().__dir__() if name != "inner_optimizer"]

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.inner_optimizer)
        return {"inner_optimizer": inner} | {name: getattr(self, name) for name in _OPTIONS}

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Any = None
    ) -> "LossScaleOptimizer":
        return super().from_config(dict(config), custom_objects)
