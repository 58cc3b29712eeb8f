"""TensorFlow's private machinery for replicas."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from mixedgrad._tf.private import Patch, private

_lib = private(
    "tensorflow.python.distribute.distribute_lib",
    *("ReplicaContextBase._merge_call", "StrategyExtendedV2.update"),
    *("UpdateContext", "get_update_replica_id"),
)
_values = private("tensorflow.python.distribute.values_util", "get_current_replica_id_as_int")
_tpu = private("tensorflow.python.distribute.tpu_util", "enclosing_tpu_context")

_Result = TypeVar("_Result")

patch_merge_call = functools.partial(Patch, tf.__internal__.distribute.interim, "maybe_merge_call")


def has_local_copy(variable: Any) -> bool:
    """A TPU's cores share one trace, in which the whole variable stands for each core's copy."""
    distributed = isinstance(variable, tf.distribute.DistributedValues)
    return distributed and _tpu.enclosing_tpu_context() is None


def local_component(variable: tf.Variable) -> tf.Variable:
    """This replica's copy of a variable."""
    return variable._get_on_device_or_primary() if has_local_copy(variable) else variable


def assign_locally(variable: tf.Variable, value: tf.Tensor) -> None:
    """Writes a `local_component` without combining the replicas' values."""
    if isinstance(variable, tf.distribute.DistributedValues):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
    else:
        variable.assign(value)


def _wrap_update(original: Callable[..., Any]) -> Callable[..., Any]:
    def update(
        extended: Any, var: Any, fn: Any, args: Any = (), kwargs: Any = None, group: bool = True
    ) -> Any:
        if _lib.get_update_replica_id() is None or not has_local_copy(var):
            return original(extended, var, fn, args, kwargs, group)
        result = fn(local_component(var), *args, **(kwargs or {}))
        return result if group else (result,)

    return update


_local_updates = Patch(_lib.StrategyExtendedV2, "update", _wrap_update)


def on_own_copies(context: tf.distribute.ReplicaContext, update: Callable[[], _Result]) -> _Result:
    """Runs cross-replica code on this replica alone, where each variable means its local copy."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_lib.UpdateContext(_values.get_current_replica_id_as_int()))
        stack.enter_context(_local_updates)
        # The base class only changes this thread's mode, and waits for no other replica.
        return _lib.ReplicaContextBase._merge_call(context, lambda _: update(), (), {})
