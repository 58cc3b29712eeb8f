"""A graph's loop in forward mode, and on many rows at once: each is one new loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._rules import batched_lists, lists, reruns
from mixedgrad._rules.batching import RowBatch, Rows, Value, on_axis
from mixedgrad._rules.op import Op
from mixedgrad._rules.registry import entry_for
from mixedgrad._rules.zeros import dense_or_zeros
from mixedgrad._tf import graphs

_Carried = dict[int, tf.Tensor]  # By position among the loop's variables.


def _changing(body: Any) -> list[int]:
    """The others are what the body captured, which it hands on as they are."""
    same = reruns.reads(body, lambda op: op.type == "Identity")
    return [index for index, sources in enumerate(same) if sources != {index}]


def _with(values: Sequence[Any], changed: Mapping[int, Any]) -> list[Any]:
    return [changed.get(index, value) for index, value in enumerate(values)]


def _looped(
    condition: Callable[..., Any], turn: Callable[..., Any], start: Any, shapes: Any, most: Any
) -> Any:
    """`most` is the loop's second input, which bounds its turns for XLA, or is -1."""
    known = tf.get_static_value(most)
    if known is None:
        most = tf.where(most < 0, most.dtype.max, most)
    bound = most if known is None else None if known < 0 else int(known)
    return tf.while_loop(condition, turn, start, shapes, maximum_iterations=bound)


def _zero_tangent(op: Op, value: tf.Tensor) -> tf.Tensor:
    blank = lists.blank_like(value, wide=True)
    return dense_or_zeros(None, value, op.walker.options) if blank is None else blank


def forward(op: Op, *given: tf.Tensor | None) -> list[tf.Tensor | None]:
    """Runs the loop again, with a tangent beside each variable that has one."""
    loop: Any = op.node.op
    body, condition = graphs.loop_body(loop), graphs.loop_condition(loop)
    inputs = list(loop.inputs)  # A walk may have added some since the node was read.
    tangents = [*given, *[None] * (len(inputs) - len(given))]
    seeded = (index for index, each in enumerate(tangents) if each is not None)
    changing = _changing(body)
    active = sorted(reruns.fed_by(seeded, op.walker.dependencies(body)).intersection(changing))

    def goes_on(values: _Carried, _: _Carried) -> tf.Tensor:
        return reruns.again(condition, _with(inputs, values))(condition.outputs[0])

    def turn(values: _Carried, pushed: _Carried) -> tuple[_Carried, _Carried]:
        outputs, found = op.walker.push_through(
            body, _with(inputs, values), _with(tangents, pushed)
        )
        filled = {
            i: _zero_tangent(op, outputs[i]) if found[i] is None else found[i] for i in active
        }
        return {index: outputs[index] for index in changing}, filled

    start = (
        {index: inputs[index] for index in changing},
        {i: _zero_tangent(op, inputs[i]) if tangents[i] is None else tangents[i] for i in active},
    )
    shapes = tuple({index: body.inputs[index].shape for index in part} for part in start)
    return _with(tangents, _looped(goes_on, turn, start, shapes, inputs[1])[1])


def _passes_rows(op: tf.Operation) -> bool:
    reads_a_size = entry_for(op.type).shape_only or op.type in batched_lists.SIZES
    return not (reads_a_size and op.outputs[0].dtype.is_integer)


def _with_rows(value: Value, batch: RowBatch) -> tf.Tensor:
    is_list = (value.tensor if isinstance(value, Rows) else value).dtype == tf.variant
    return batched_lists.with_rows(value, batch) if is_list else on_axis(value, 0, batch)


def batched(op: tf.Operation, values: Sequence[Value], batch: RowBatch) -> list[Value] | None:
    """For a loop that takes as many turns for every row."""
    body, condition = graphs.loop_body(op), graphs.loop_condition(op)
    seeded = (index for index, value in enumerate(values) if isinstance(value, Rows))
    varying = reruns.fed_by(seeded, reruns.reads(body, _passes_rows))
    changing = _changing(body)
    if (
        varying & reruns.reads(condition, _passes_rows)[0]
        or graphs.holds_overridden_gradient(op)
        or any(_is_optional(body.inputs[index]) for index in varying)
    ):
        return None

    def packed(state: Sequence[Value]) -> _Carried:
        return {i: _with_rows(state[i], batch) if i in varying else state[i] for i in changing}

    def unpacked(carried: _Carried) -> list[Value]:
        return _with(values, {i: Rows(x) if i in varying else x for i, x in carried.items()})

    shapes = {index: body.inputs[index].shape for index in changing}
    rows = tf.TensorShape([None if tf.is_tensor(batch.rows) else batch.rows])
    shapes |= {
        index: rows.concatenate(shape)
        for index, shape in shapes.items()
        if index in varying and body.inputs[index].dtype != tf.variant
    }
    (final,) = _looped(
        lambda carried: batch.through(condition, unpacked(carried))[0],
        lambda carried: [packed(batch.through(body, unpacked(carried)))],
        [packed(values)],
        [shapes],
        values[1],
    )
    return unpacked(final)


def _is_optional(tensor: tf.Tensor) -> bool:
    """Or any other variant that isn't a list of plain tensors."""
    return tensor.dtype == tf.variant and lists.element_dtype(tensor) in (None, tf.variant)
