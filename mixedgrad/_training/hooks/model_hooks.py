"""The methods of `keras.Model` that `attach` and `install` wrap.

Each hook takes the original method, bound, and then the model and that method's arguments.
"""

from typing import Any

import keras

from mixedgrad._dtypes import widen
from mixedgrad._tf.patches import Method
from mixedgrad._training.hooks import compile_hooks, loop_hooks
from mixedgrad._training.resuming import backups, keras_routes


def _aggregate_additional_loss(original: Method, model: keras.Model, loss: Any) -> Any:
    # Keras can't add a half variable's regularizer to the float32 loss.
    return original(widen(loss))


HOOKS: dict[str, Any] = {
    "_aggregate_additional_loss": _aggregate_additional_loss,
    "compile": compile_hooks.on_compile,
    "make_train_function": compile_hooks.on_make_train_function,
    "make_predict_function": compile_hooks.on_make_predict_function,
    "_make_function": compile_hooks.on_make_function,
    "_maybe_symbolic_build": compile_hooks.on_maybe_symbolic_build,
    "_get_metrics_result_or_logs": loop_hooks.on_get_metrics_result_or_logs,
    "reset_metrics": loop_hooks.on_reset_metrics,
    "train_on_batch": loop_hooks.on_train_on_batch,
    "fit": loop_hooks.on_fit,
    "evaluate": loop_hooks.with_callbacks,
    "predict": loop_hooks.with_callbacks,
    "predict_on_batch": loop_hooks.with_checkpoints,
    "test_on_batch": loop_hooks.with_checkpoints,
    "save": keras_routes.on_save,
    "save_weights": keras_routes.on_save,
    "load_weights": backups.on_load_weights,
    "_trackable_children": keras_routes.on_trackable_children,
    "_lookup_dependency": keras_routes.on_lookup_dependency,
    "get_state_tree": keras_routes.on_get_state_tree,
    "set_state_tree": keras_routes.on_set_state_tree,
}


# `install` takes over checkpoints everywhere, and so has no need of the first two. The others are
# methods of all that TensorFlow can save.
ONLY_WHEN_ATTACHED = {
    "predict_on_batch",
    "test_on_batch",
    "_lookup_dependency",
    "_trackable_children",
}
