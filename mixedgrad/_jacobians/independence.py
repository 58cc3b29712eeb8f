"""Proving that examples don't interact, which a forward-mode `batch_jacobian` relies on.

Follows the axis that indexes examples from the source to the target. An op that is unknown here
counts as an interaction: that costs speed, where a wrong guess would cost a wrong Jacobian.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from mixedgrad._core.walk import Step
from mixedgrad._jacobians.elementwise import ACTIVATION_GRADIENTS, BROADCASTING
from mixedgrad._rules.node import Node
from mixedgrad._tf.runtime import static_dims


class _Place(NamedTuple):
    """Examples lie along `axis`, each in `run` consecutive positions."""

    axis: int
    run: int = 1


def _rank(value: object) -> int:
    return len(static_dims(value) or ())


def _constant(node: Node, index: int) -> list[int] | None:
    value = node.inputs[index]
    known = tf.get_static_value(value) if isinstance(value, tf.Tensor) else None
    return None if known is None else [int(each) for each in known.flat]


def _axes(node: Node, index: int, operand: int = 0) -> list[int] | None:
    axes = _constant(node, index)
    return None if axes is None else [axis % _rank(node.inputs[operand]) for axis in axes]


def _elementwise(node: Node, index: int, place: _Place) -> _Place | None:
    return place._replace(axis=place.axis + _rank(node.outputs[0]) - _rank(node.inputs[index]))


def _along_last_axis(node: Node, index: int, place: _Place) -> _Place | None:
    return place if index == 0 and place.axis < _rank(node.inputs[0]) - 1 else None


def _per_image(node: Node, index: int, place: _Place) -> _Place | None:
    data = 2 if "BackpropInput" in node.type else 0
    return place if index == data and place.axis == 0 else None


def _matrix_product(node: Node, index: int, place: _Place) -> _Place | None:
    from_end = place.axis - _rank(node.inputs[index])
    if from_end >= -2:
        names = ("transpose_a", "transpose_b") if node.type == "MatMul" else ("adj_x", "adj_y")
        free = -1 if bool(node.attr(names[index])) != bool(index) else -2
        if from_end != free:
            return None
        from_end = index - 2
    return place._replace(axis=_rank(node.outputs[0]) + from_end)


def _einsum(node: Node, index: int, place: _Place) -> _Place | None:
    operands, _, result = node.attr("equation").decode().partition("->")

    def labels(term: str, value: object) -> list[str]:
        head, dots, tail = term.partition("...")
        hidden = _rank(value) - len(head + tail) if dots else 0
        return [*head, *map(str, range(-hidden, 0)), *tail]

    own = labels(operands.split(",")[index], node.inputs[index])
    kept, label = labels(result, node.outputs[0]), own[place.axis]
    return (
        place._replace(axis=kept.index(label)) if label in kept and own.count(label) == 1 else None
    )


def _reshape(node: Node, index: int, place: _Place) -> _Place | None:
    before, after = static_dims(node.inputs[0]) or (), static_dims(node.outputs[0]) or ()

    def size(dims: Sequence[int | None]) -> int:
        return math.prod(dim or 0 for dim in dims)  # 0 if unknown.

    outer, inner = size(before[: place.axis]), place.run * size(before[place.axis + 1 :])
    for axis in range(len(after)):
        rest = size(after[axis + 1 :])
        if outer and inner and rest and size(after[:axis]) == outer and inner % rest == 0:
            return _Place(axis, inner // rest)
    return None


def _reduction(node: Node, index: int, place: _Place) -> _Place | None:
    axes = _axes(node, 1)
    if axes is None or place.axis in axes:
        return None
    removed = 0 if node.attr("keep_dims") else sum(axis < place.axis for axis in set(axes))
    return place._replace(axis=place.axis - removed)


def _transpose(node: Node, index: int, place: _Place) -> _Place | None:
    order = _axes(node, 1)
    return None if order is None else place._replace(axis=order.index(place.axis))


def _along_given_axis(node: Node, index: int, place: _Place) -> _Place | None:
    axes = _axes(node, 0 if node.type == "Split" else len(node.inputs) - 1, index)
    return None if axes is None or place.axis in axes else place


def _gather(node: Node, index: int, place: _Place) -> _Place | None:
    axes = _axes(node, 2)
    return place if axes is not None and place.axis < axes[0] else None


def _pack(node: Node, index: int, place: _Place) -> _Place | None:
    axis = (node.attr("axis") or 0) % _rank(node.outputs[0])
    return place._replace(axis=place.axis + (axis <= place.axis))


def _unpack(node: Node, index: int, place: _Place) -> _Place | None:
    axis = (node.attr("axis") or 0) % _rank(node.inputs[0])
    return None if axis == place.axis else place._replace(axis=place.axis - (axis < place.axis))


def _pad(node: Node, index: int, place: _Place) -> _Place | None:
    widths = _constant(node, 1)
    unpadded = widths is not None and not any(widths[2 * place.axis : 2 * place.axis + 2])
    return place if index == 0 and unpadded else None


def _slice(node: Node, index: int, place: _Place) -> _Place | None:
    def first(mask: str) -> bool:
        return bool((node.attr(f"{mask}_mask") or 0) & 1)

    strides = _constant(node, 3)
    if place.axis or not strides:
        return None
    if first("ellipsis"):
        added = (node.attr("new_axis_mask") or 0).bit_count()
        return place if len(strides) - 1 - added < _rank(node.inputs[0]) else None
    whole = first("begin") and first("end") and strides[0] == 1
    return place if whole and not (first("new_axis") or first("shrink_axis")) else None


_FOLLOW: dict[str, Callable[[Node, int, _Place], _Place | None]] = {
    **dict.fromkeys((*BROADCASTING, *ACTIVATION_GRADIENTS), _elementwise),
    **dict.fromkeys(("AddN", "BroadcastTo", "EnsureShape", "Silu", "Tanh64"), _elementwise),
    **dict.fromkeys(("BiasAdd", "LogSoftmax", "Softmax"), _along_last_axis),
    **dict.fromkeys(("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"), _per_image),
    **dict.fromkeys(("Conv2D", "Conv2DBackpropInput", "Conv3D"), _per_image),
    **dict.fromkeys(("DepthwiseConv2dNative", "ResizeBilinear"), _per_image),
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "BatchMatMulV3"), _matrix_product),
    **dict.fromkeys(("ExpandDims", "Reshape", "Squeeze"), _reshape),
    **dict.fromkeys(("Max", "Mean", "Min", "Prod", "Sum"), _reduction),
    **dict.fromkeys(("ConcatV2", "Cumsum", "ReverseV2", "Split", "SplitV"), _along_given_axis),
    **dict.fromkeys(("MirrorPad", "Pad", "PadV2"), _pad),
    "Einsum": _einsum,
    "GatherV2": _gather,
    "Pack": _pack,
    "StridedSlice": _slice,
    "Transpose": _transpose,
    "Unpack": _unpack,
}


def interaction(steps: Sequence[Step], target: int, source: int) -> str | None:
    """The op at which examples may interact, or `None` if they provably don't."""
    places = {source: _Place(0)}
    for node, needs in steps:
        ranked = all(static_dims(value) is not None for value in (*node.inputs, *node.outputs))
        if node.type not in _FOLLOW or not ranked:
            return node.type
        found = {
            _FOLLOW[node.type](node, index, places[key])
            for index, key in enumerate(node.input_keys)
            if needs[index]
        }
        place = found.pop()
        if found or place is None:
            return node.type
        places.update(dict.fromkeys(node.output_keys, place))
    return None if places.get(target, _Place(0)) == _Place(0) else steps[-1].node.type
