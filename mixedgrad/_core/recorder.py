"""Hooks that feed the open tapes of each thread. TensorFlow is patched only while one is open."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._core.record import Record, differentiable_keys, mark_of
from mixedgrad._rules import calls, custom, py_function, rule_for
from mixedgrad._rules.node import Dropped, Node
from mixedgrad._tf import runtime
from mixedgrad._tf.runtime import key_of, static_dims

# Announced by TensorFlow, but already known to us as primitive ops or as captures.
_COPIES = frozenset({"ReadVariableOp", "captured_value"})
_HANDLES = (tf.resource, tf.variant)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.records: list[Record] = []
        self.hooks = contextlib.ExitStack()


_thread = _Thread()


def start(record: Record) -> None:
    if not _thread.records:
        _thread.hooks = _install_hooks()
    record.begin()
    _thread.records.append(record)


def stop(record: Record) -> None:
    _thread.records.remove(record)
    record.end()
    if not _thread.records:
        _thread.hooks.close()


@contextlib.contextmanager
def recording(record: Record) -> Iterator[None]:
    start(record)
    try:
        yield
    finally:
        stop(record)


def we_are_recording() -> bool:
    return bool(_thread.records)


def anyone_is_recording() -> bool:
    return we_are_recording() or runtime.stock_tape_is_recording()


def _eager_records() -> list[Record]:
    """The open tapes that would record an eager op now."""
    stopped = runtime.recording_is_stopped()
    return [r for r in _thread.records if r.eager and (r.began_stopped or not stopped)]


def _interested(tensors: Sequence[tf.Tensor]) -> list[Record]:
    keys = [key_of(tensor) for tensor in tensors if isinstance(tensor, tf.Tensor)]
    return [record for record in _eager_records() if not record.tracked.isdisjoint(keys)]


def _drop(value: Any) -> Any:
    dtype = value.dtype
    return value if dtype in _HANDLES else Dropped(static_dims(value), dtype, value.device)


def _eager_node(op_type: str, inputs: Sequence[Any], outputs: Sequence[Any], **rest: Any) -> Node:
    # Copies, because callers go on to change these lists.
    keys = list(map(key_of, inputs)), list(map(key_of, outputs))
    return Node(op_type, *keys, list(inputs), list(outputs), **rest)


def _add(node: Node) -> None:
    """Gives an eager node to each tape that tracks one of its inputs."""
    mark, kept = mark_of(node), None
    for record in _thread.records:
        if not record.eager:
            continue
        if node.type == "StopGradient":  # It runs with recording stopped.
            record.marks.append(mark)
            continue
        if runtime.recording_is_stopped() and not record.began_stopped:
            continue
        record.marks.append(mark)
        if record.tracked.isdisjoint(node.input_keys):
            continue
        if record.checker is not None:
            record.checker.forward(node)
        keys = differentiable_keys(node)
        if keys:
            kept = kept or _without_unread_values(node)
            record.tracked.update(keys)
            record.nodes.append(kept)


def _without_unread_values(node: Node) -> Node:
    rule, inputs, outputs = rule_for(node), node.inputs, node.outputs
    if rule.inputs is not None:
        inputs = [x if index in rule.inputs else _drop(x) for index, x in enumerate(inputs)]
    if not rule.outputs:
        outputs = list(map(_drop, outputs))
    return Node(
        *(node.type, node.input_keys, node.output_keys, inputs, outputs),
        *(node.attrs, None, node.backward, node.captured),
    )


def _on_eager_op(op_type: str, inputs: Any, attrs: Any, outputs: Any) -> None:
    if inputs:
        _add(_eager_node(op_type, inputs, outputs or (), attrs=attrs or ()))


def _on_graph_op(outputs: Sequence[tf.Tensor]) -> None:
    for record in _thread.records:
        if outputs and record.checker is not None and not record.eager:
            record.checker.forward_in_graph(outputs[0].op, record.tracked)


def _composite_node(name: str, outputs: Any, inputs: Any, backward: Callable[..., Any]) -> Node:
    scope = runtime.closure_of(backward)
    if "remapped_captures" not in scope:
        return custom.custom_node(_eager_node(name, inputs, outputs), backward)
    return _eager_node(
        "Call",
        inputs,
        outputs,
        attrs=(name, tuple(scope["skip_positions"])),
        backward=scope["backward"],
        captured=scope["remapped_captures"],
    )


def _on_announcement(name: Any, outputs: Any, inputs: Any, backward: Callable[..., Any]) -> None:
    """A composite call says what it took, what it made, and how to differentiate it."""
    if name in _COPIES or not outputs:
        return
    name = tf.compat.as_str(name)
    if tf.executing_eagerly():
        _add(_composite_node(name, outputs, inputs, backward))
    elif "remapped_captures" in runtime.closure_of(backward):
        # A stock tape is open too, and had this call's backward function built in advance.
        for record in _thread.records:
            if not record.eager:
                node = _composite_node(name, outputs, inputs, backward)
                record.prepared_calls[node.output_keys[0]] = node


def _on_variable(variable: tf.Variable) -> None:
    for record in _thread.records:
        if record.watch_accessed and variable.trainable:
            record.watch_variable(variable)


def _read(argument: Any) -> Any:
    if isinstance(argument, runtime.ResourceVariable):
        return tf.convert_to_tensor(argument)
    if type(argument) in (list, tuple) and any(
        isinstance(member, runtime.ResourceVariable) for member in argument
    ):
        return list(map(_read, argument))
    return argument


def _wrap_fast_path(original: Callable[..., Any]) -> Callable[..., Any]:
    # The fast path reads a variable that it is given without telling any callback.
    return lambda *args: original(*map(_read, args)) if _thread.records else original(*args)


def _wrap_slow_path_test(original: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: original() or (bool(_thread.records) and tf.executing_eagerly())


def _wrap_slow_path(original: Callable[..., None]) -> Callable[..., None]:
    def record_gradient(op_type: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        original(op_type, inputs, attrs, outputs)
        if _thread.records and tf.executing_eagerly():
            _on_eager_op(op_type, inputs, attrs, outputs)

    return record_gradient


def _wrap_announcement(original: Callable[..., None]) -> Callable[..., None]:
    def record_operation(
        op_type: Any, outputs: Any, inputs: Any, backward_function: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(op_type, outputs, inputs, backward_function, *args, **kwargs)
        if _thread.records:
            _on_announcement(op_type, outputs, inputs, backward_function)

    return record_operation


def _wrap_variable_access(original: Callable[..., None]) -> Callable[..., None]:
    def variable_accessed(variable: tf.Variable) -> None:
        original(variable)
        _on_variable(variable)

    return variable_accessed


def _wrap_order_query(original: Callable[..., int]) -> Callable[..., int]:
    def possible_order(tensors: Sequence[tf.Tensor]) -> int:
        stock = original(tensors)
        if not tf.executing_eagerly():
            # Alone, we read the graph and need no preparation. A stock tape needs it for any
            # derivative beyond the first, and doesn't know that ours is one of them.
            shared = stock and any(not record.eager for record in _thread.records)
            return runtime.HIGHER_ORDER if shared else stock
        ours = sum(1 + record.persistent for record in _interested(tensors))
        return min(stock + ours, runtime.HIGHER_ORDER)

    return possible_order


def _wrap_function_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_flat(function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        if _thread.records and tf.executing_eagerly():
            for variable in function.graph.variables:
                _on_variable(variable)
            records = _interested([*tensor_inputs, *captured_inputs])
            if records:
                with calls.prepared_for_our_walk(function, records[-1].walker) as twin:
                    return original(twin, tensor_inputs, captured_inputs)
        return original(function, tensor_inputs, captured_inputs)

    return call_flat


def _wrap_py_function(original: Callable[..., Any]) -> Callable[..., Any]:
    def py_func(func: Any, inp: Any, Tout: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: N803
        several = isinstance(Tout, list | tuple)
        dtypes = Tout if several else [Tout]
        if not (
            kwargs.get("use_eager_py_func")
            and not kwargs.get("is_grad_func")
            and tf.executing_eagerly()
            and _eager_records()
            and dtypes
            and not any(isinstance(dtype, tf.TypeSpec) for dtype in dtypes)
            and not any(isinstance(x, tf.RaggedTensor | tf.SparseTensor) for x in inp)
        ):
            return original(func, inp, Tout, *args, **kwargs)
        results = py_function.as_results(func(*map(tf.convert_to_tensor, inp)), dtypes)
        return results if several else results[0]

    return py_func


_PATCHES = (
    runtime.patch_fast_path(_wrap_fast_path),
    runtime.patch_slow_path_test(_wrap_slow_path_test),
    runtime.patch_slow_path(_wrap_slow_path),
    runtime.patch_announcement(_wrap_announcement),
    runtime.patch_backprop_announcement(_wrap_announcement),
    runtime.patch_variable_access(_wrap_variable_access),
    runtime.patch_order_query(_wrap_order_query),
    runtime.patch_function_call(_wrap_function_call),
    runtime.patch_py_function(_wrap_py_function),
)


def _install_hooks() -> contextlib.ExitStack:
    records = _thread.records

    def on_op(
        op_type: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        # `MirroredStrategy`'s replica threads share one list of callbacks.
        if _thread.records is records and graph is None:
            _on_eager_op(op_type, inputs, attrs, outputs)
        elif _thread.records is records:
            _on_graph_op(outputs)
        # In a graph this becomes the op's result. We were given a tuple, and callers expect a list.
        return None if graph is None or outputs is None else list(outputs)

    with contextlib.ExitStack() as hooks:
        for patch in _PATCHES:
            hooks.enter_context(patch)
        runtime.add_op_callback(on_op)
        hooks.callback(runtime.remove_op_callback, on_op)
        return hooks.pop_all()
