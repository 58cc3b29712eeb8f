"""Eager checkpoints: nodes that let go of their values, and making those again.

The ops inside a checkpoint are recorded like any others. So nothing is called twice, a random op's
draw and a variable's value are kept as they were, and every order of derivative works.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from mixedgrad._record import recorder
from mixedgrad._record.evaluator import is_repeatable, run_again
from mixedgrad._rules.node import Dropped, Node
from mixedgrad._tf.runtime import static_dims


@dataclasses.dataclass(eq=False)
class Checkpoint:
    around: tuple["Checkpoint", ...]  # Outermost first.
    nodes: list[Node] = dataclasses.field(default_factory=list)  # With those of the ones inside.
    wanted: set[int] = dataclasses.field(default_factory=set)  # The keys that are asked of it.


class Forgotten(Dropped):
    """Stands for a tensor that its checkpoint can make again."""

    __slots__ = ("checkpoint",)

    def __init__(self, value: tf.Tensor, checkpoint: Checkpoint) -> None:
        super().__init__(static_dims(value), value.dtype, value.device)
        self.checkpoint = checkpoint


class Open:
    """The checkpoints that one thread is inside."""

    def __init__(self) -> None:
        self.stack: tuple[Checkpoint, ...] = ()
        self._made: dict[int, tuple[Checkpoint, ...]] = {}  # The stack when each key was made.

    def hear(self, node: Node) -> None:
        if node.output_keys and is_repeatable(node.type, node.outputs):
            self._made.update(dict.fromkeys(node.output_keys, self.stack))
            light = self.without_values(node, is_saved=False)
            for checkpoint in self.stack:
                checkpoint.nodes.append(light)

    def without_values(self, node: Node, *, is_saved: bool = True) -> Node:
        """`is_saved` says that a rule will ask for them."""

        def forgotten(key: int, value: Any) -> Any:
            if key not in self._made or isinstance(value, Dropped):
                return value
            shared = [a for a, b in zip(self._made[key], self.stack, strict=False) if a is b]
            if is_saved or shared[-1] is not self.stack[-1]:
                shared[-1].wanted.add(key)
            return Forgotten(value, shared[-1])

        return dataclasses.replace(
            node,
            inputs=list(map(forgotten, node.input_keys, node.inputs)),
            outputs=list(map(forgotten, node.output_keys, node.outputs)),
            checkpoint=self.stack[-1],
        )


@contextlib.contextmanager
def checkpoint() -> Iterator[None]:
    outer = recorder.thread.checkpoints
    inside = recorder.thread.checkpoints = outer or Open()
    inside.stack += (Checkpoint(inside.stack),)
    try:
        yield
    finally:
        inside.stack, recorder.thread.checkpoints = inside.stack[:-1], outer


def remade(checkpoint: Checkpoint, recall: Callable[[int, Any], tf.Tensor]) -> dict[int, tf.Tensor]:
    """Its wanted values. `recall` gives those that an enclosing checkpoint made."""
    needed, last_uses = set(checkpoint.wanted), []
    for node in reversed(checkpoint.nodes):
        if not needed.isdisjoint(node.output_keys):
            last_uses.append((node, set(node.input_keys) - needed))
            needed.update(node.input_keys)
    values: dict[int, tf.Tensor] = {}
    for node, finished in reversed(last_uses):
        pairs = zip(node.input_keys, node.inputs, strict=True)
        inputs = [values[key] if key in values else recall(key, x) for key, x in pairs]
        with tf.device(node.outputs[0].device):
            values.update(zip(node.output_keys, run_again(node, inputs), strict=True))
        for key in finished:
            values.pop(key, None)
    return {key: values[key] for key in checkpoint.wanted}
