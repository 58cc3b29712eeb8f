"""Rules that follow the axis of examples through an op, from one input to the outputs.

Each returns where the examples lie afterwards, or `None` if they may interact.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._rules.node import Node
from mixedgrad._shapes import reshaped_dims
from mixedgrad._tf import op_defs
from mixedgrad._tf.runtime import static_dims

_ON_AXES = frozenset(
    {"AddV2", "Cast", "ConcatV2", "GreaterEqual", "Less", "Pack", "Range", "SelectV2", "Sub"}
    | {"Cumsum", "ExpandDims", "Fill", "FloorMod", "InvertPermutation", "Reshape", "StridedSlice"}
    | {"ConcatOffset"}
)


class Place(NamedTuple):
    """Examples lie along `axis`, each in `run` consecutive positions, `cycles` times over."""

    axis: int
    run: int = 1
    cycles: int = 1


def _rank(value: object) -> int:
    return len(static_dims(value) or ())


def folded(tensor: tf.Tensor) -> Any:
    """Batching rules and `tf.nn.softmax` compute axes, by ops that `get_static_value` won't run."""
    known = tf.get_static_value(tensor)
    if known is not None or not tf.is_symbolic_tensor(tensor) or tensor.op.type not in _ON_AXES:
        return known
    operands = list(map(folded, tensor.op.inputs))
    if any(each is None for each in operands):
        return None
    with tf.init_scope():
        return op_defs.run(tensor.op.type, operands, tensor.op.get_attr)[tensor.value_index].numpy()


def _constant(node: Node, index: int) -> list[int] | None:
    value = node.inputs[index]
    known = folded(value) if isinstance(value, tf.Tensor) else None
    return None if known is None else [int(each) for each in known.flat]


def axes_of(node: Node, index: int, operand: int = 0) -> list[int] | None:
    axes = _constant(node, index)
    return None if axes is None else [axis % _rank(node.inputs[operand]) for axis in axes]


def elementwise(node: Node, index: int, place: Place) -> Place | None:
    return place._replace(axis=place.axis + _rank(node.outputs[0]) - _rank(node.inputs[index]))


def unmoved(node: Node, index: int, place: Place) -> Place:
    """For copies of several tensors."""
    return place


def along_last_axis(node: Node, index: int, place: Place) -> Place | None:
    return place if index == 0 and place.axis < _rank(node.inputs[0]) - 1 else None


def along_last_axes(count: int) -> Callable[[Node, int, Place], Place | None]:
    """For an op that works within the last axes of each input, and keeps the others first."""

    def follow(node: Node, index: int, place: Place) -> Place | None:
        rank = _rank(node.inputs[index])
        is_broadcast = any(_rank(each) > rank for each in node.inputs)
        return place if place.axis < rank - count and not is_broadcast else None

    return follow


per_matrix = along_last_axes(2)


def diagonals(node: Node, index: int, place: Place) -> Place | None:
    """For an op that makes matrices with given diagonals."""
    return place if place.axis < _rank(node.outputs[0]) - 2 else None


def per_image_of(*images: int) -> Callable[[Node, int, Place], Place | None]:
    """For an op on batches of images, which are these inputs."""
    return lambda node, index, place: place if index in images and place.axis == 0 else None


per_image = per_image_of(0)


def pooled_from(*images: int) -> Callable[[Node, int, Place], Place | None]:
    """XLA lets a window span several examples."""

    def follow(node: Node, index: int, place: Place) -> Place | None:
        given = node.type.endswith("V2")
        lists = (
            [_constant(node, -2), _constant(node, -1)]
            if given
            else [node.attr("ksize"), node.attr("strides")]
        )
        is_within = all(each and each[0] == 1 for each in lists)
        return per_image_of(*images)(node, index, place) if is_within else None

    return follow


def matrix_product(node: Node, index: int, place: Place) -> Place | None:
    from_end = place.axis - _rank(node.inputs[index])
    if from_end >= -2:
        names = ("transpose_a", "transpose_b") if node.type == "MatMul" else ("adj_x", "adj_y")
        free = -1 if bool(node.attr(names[index])) != bool(index) else -2
        if from_end != free:
            return None
        from_end = index - 2
    return place._replace(axis=_rank(node.outputs[0]) + from_end)


def labels_of(term: str, value: object) -> list[str]:
    """One for each axis of an einsum's operand or result."""
    head, dots, tail = term.partition("...")
    hidden = _rank(value) - len(head + tail) if dots else 0
    return [*head, *map(str, range(-hidden, 0)), *tail]


def einsum(node: Node, index: int, place: Place) -> Place | None:
    operands, _, result = node.attr("equation").decode().partition("->")
    own = labels_of(operands.split(",")[index], node.inputs[index])
    kept, label = labels_of(result, node.outputs[0]), own[place.axis]
    return (
        place._replace(axis=kept.index(label)) if label in kept and own.count(label) == 1 else None
    )


def reshape(node: Node, index: int, place: Place) -> Place | None:
    asked = node.inputs[1] if node.type == "Reshape" else None
    before, after = static_dims(node.inputs[0]) or (), reshaped_dims(node.outputs[0], asked)

    def size(dims: Sequence[int | None]) -> int:
        return math.prod(dim or 0 for dim in dims)  # 0 if unknown.

    outer, inner = size(before[: place.axis]), place.run * size(before[place.axis + 1 :])
    for axis in range(len(after)):
        rest = size(after[axis + 1 :])
        if outer and inner and rest and size(after[:axis]) == outer and inner % rest == 0:
            return Place(axis, inner // rest, place.cycles)
    return None


def reduction(node: Node, index: int, place: Place) -> Place | None:
    axes = axes_of(node, 1)
    if axes is None or place.axis in axes:
        return None
    removed = 0 if node.attr("keep_dims") else sum(axis < place.axis for axis in set(axes))
    return place._replace(axis=place.axis - removed)


def transpose(node: Node, index: int, place: Place) -> Place | None:
    order = axes_of(node, 1)
    return None if order is None else place._replace(axis=order.index(place.axis))


def along_given_axis(node: Node, index: int, place: Place) -> Place | None:
    axes = axes_of(node, 0 if node.type == "Split" else len(node.inputs) - 1, index)
    return None if axes is None or place.axis in axes else place


def gather(node: Node, index: int, place: Place) -> Place | None:
    axes = axes_of(node, 2)
    return place if axes is not None and place.axis < axes[0] else None


def pack(node: Node, index: int, place: Place) -> Place | None:
    axis = node.attr("axis") % _rank(node.outputs[0])
    return place._replace(axis=place.axis + (axis <= place.axis))


def unpack(node: Node, index: int, place: Place) -> Place | None:
    axis = node.attr("axis") % _rank(node.inputs[0])
    return None if axis == place.axis else place._replace(axis=place.axis - (axis < place.axis))


def pad(node: Node, index: int, place: Place) -> Place | None:
    widths = _constant(node, 1)
    unpadded = widths is not None and not any(widths[2 * place.axis : 2 * place.axis + 2])
    return place if index == 0 and unpadded else None


def tile(node: Node, index: int, place: Place) -> Place | None:
    multiples = _constant(node, 1)
    return place if multiples is not None and multiples[place.axis] == 1 else None


def window(node: Node, index: int, place: Place) -> Place | None:
    """For `tf.slice`."""
    begin, size = _constant(node, 1), _constant(node, 2)
    whole = (-1, (static_dims(node.inputs[0]) or ())[place.axis])
    return (
        place if begin and size and begin[place.axis] == 0 and size[place.axis] in whole else None
    )


def sequences(node: Node, index: int, place: Place) -> Place | None:
    return None if place.axis == node.attr("seq_dim") else place


def unsliced(node: Node, index: int, place: Place) -> Place | None:
    """For a strided slice's backward op: the axis that the slice would have moved to `place`."""
    forward = dataclasses.replace(node, inputs=[node.outputs[0], *node.inputs[1:]])
    before = (place._replace(axis=axis) for axis in range(_rank(node.outputs[0])))
    return next((each for each in before if strided_slice(forward, 0, each) == place), None)


def strided_slice(node: Node, index: int, place: Place) -> Place | None:
    def has(mask: str, position: int) -> bool:
        return bool(node.attr(f"{mask}_mask") >> position & 1)

    strides, read, made = _constant(node, 3), 0, 0
    if not strides:
        return None
    unnamed = _rank(node.inputs[0]) - len(strides) + 1 + node.attr("new_axis_mask").bit_count()
    for position, stride in enumerate(strides):
        if has("ellipsis", position):
            if place.axis < read + unnamed:
                break
            read, made = read + unnamed, made + unnamed
        elif has("new_axis", position):
            made += 1
        elif read == place.axis:
            begin, end = (_constant(node, each) for each in (1, 2))
            length = (static_dims(node.inputs[0]) or ())[read]
            from_the_start = has("begin", position) or (begin and begin[position] == 0)
            to_the_end = has("end", position) or (end and length and end[position] >= length)
            whole = from_the_start and to_the_end and stride == 1
            if not whole or has("shrink_axis", position):
                return None
            break
        else:
            read, made = read + 1, made + (not has("shrink_axis", position))
    return place._replace(axis=place.axis - read + made)


def in_list(node: Node, index: int, place: Place) -> Place | None:
    """A list's place is that in each of its elements."""
    axis = place.axis + (node.type == "TensorListStack") - (node.type == "TensorListFromTensor")
    return place._replace(axis=axis) if axis >= 0 else None


def batch_norm(node: Node, index: int, place: Place) -> Place | None:
    return None if node.attr("is_training") else per_image(node, index, place)


def space_to_batch(node: Node, index: int, place: Place) -> Place | None:
    """A dilated convolution stacks one copy of the batch for each offset, and then undoes that."""
    blocks = math.prod(_constant(node, 1) or [0])
    if place.axis or not blocks:
        return None
    if node.type == "SpaceToBatchND":
        return place._replace(cycles=place.cycles * blocks)
    return None if place.cycles % blocks else place._replace(cycles=place.cycles // blocks)
