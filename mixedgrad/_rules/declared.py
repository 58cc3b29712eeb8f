"""Values that are computed one way and differentiated another.

The backward pass may be differentiated itself, by an outer tape or, as part of a `tf.function`,
long after it was traced. So where it takes a shortcut that has no derivative, or the wrong one, it
declares what the result stands for. `tf.custom_gradient` would do, but it rounds cotangents, and
keeps every graph that uses it alive for good.
"""

import dataclasses
import threading
import uuid
from collections.abc import Sequence
from typing import Any, Protocol

import tensorflow as tf

from mixedgrad._dtypes import cast, widen
from mixedgrad._rules.op import Adjoint, Node, Op, Walker
from mixedgrad._rules.table import rule
from mixedgrad._tf import graphs, runtime, xla


class Primitive(Protocol):
    """A function of tensors. It is hashable, and holds no tensor."""

    def pull_back(self, op: Op, cotangent: Any) -> list[Adjoint]: ...


@dataclasses.dataclass(frozen=True)
class Announcement:
    """Stands where an eager composite call has its backward function."""

    primitive: Primitive


_names: dict[Primitive, str] = {}
_primitives: dict[str, Primitive] = {}
_lock = threading.Lock()


def declared(
    value: tf.Tensor, primitive: Primitive, inputs: Sequence[tf.Tensor], walker: Walker
) -> tf.Tensor:
    """`value`, which every tape will differentiate as `primitive` of `inputs`."""
    if tf.executing_eagerly():
        if walker.is_recorded():
            runtime.announce("Declared", [value], list(inputs), Announcement(primitive))
        return value
    with graphs.current_graph().gradient_override_map({"IdentityN": _name_of(primitive, walker)}):
        return tf.identity_n([value, *inputs])[0]


def _name_of(primitive: Primitive, walker: Walker) -> str:
    """The name of its rule in TensorFlow's registry, where the stock tape will look."""
    plain = walker.plain()

    def stock_rule(op: tf.Operation, cotangent: tf.Tensor, *_: Any) -> list[Adjoint]:
        inputs = list(op.inputs)[1:]
        node = Node("Declared", (), (), inputs, op.outputs[:1], attrs=(primitive,))
        view = Op(node, [True] * len(inputs), plain)
        adjoints = primitive.pull_back(view, widen(tf.convert_to_tensor(cotangent)))
        return [None, *(cast(each, x.dtype) for each, x in zip(adjoints, inputs, strict=True))]

    with _lock:
        if primitive not in _names:
            # Unique, because a SavedModel carries the name to other processes.
            name = _names[primitive] = f"Mixedgrad-{uuid.uuid4().hex}"
            _primitives[name] = primitive
            tf.RegisterGradient(name)(stock_rule)
        return _names[primitive]


def node_in_graph(node: Node, name: str) -> Node | None:
    """The node that an `IdentityN` stands for, if `declared` made it."""
    if name not in _primitives:
        return None
    keys = node.input_keys[1:], node.output_keys[:1]
    return Node("Declared", *keys, node.inputs[1:], node.outputs[:1], attrs=(_primitives[name],))


@rule("Declared")
def _declared(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    return op.node.attrs[0].pull_back(op, cotangent)


@dataclasses.dataclass(frozen=True)
class _Copy:
    def pull_back(self, op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
        return [cotangent]


def stored(tensor: tf.Tensor, walker: Walker) -> tf.Tensor:
    """`xla.stored`, with a derivative."""
    return declared(xla.stored(tensor), _Copy(), [tensor], walker) if xla.is_available() else tensor
