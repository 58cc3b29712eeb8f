"""A traced graph in the form that passes see, and the changes that they can make to it."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._passes.form import Instruction, Value
from mixedgrad._record.evaluator import evaluate
from mixedgrad._record.graph_nodes import plain_node, plain_nodes
from mixedgrad._record.repeating import effect_of
from mixedgrad._rules import Node, Op, Walker, declared, entry_for
from mixedgrad._tf import graphs, rewiring, xla
from mixedgrad._tf.runtime import key_of, static_dims


def _saved_in(tensor: tf.Tensor) -> Any:
    is_list = tensor.dtype == tf.variant and tensor.op.type in graphs.LOOPS
    dtype = graphs.list_element_dtype(tensor) if is_list else None
    if dtype in (None, tf.variant, tf.resource):
        return None
    turns, shape = tf.get_static_value(tensor.op.inputs[1]), graphs.list_element_shape(tensor)
    dims = shape.as_list() if shape.rank else [1]
    return (None if turns is None or turns < 0 else int(turns), *dims), dtype


class Program:
    """The graph that is being traced. `instructions` has its ops in the order of their making."""

    def __init__(self, walker: Walker) -> None:
        self._graph, self._walker = graphs.current_graph(), walker
        self.under_xla = graphs.under_xla()
        self.instructions: list[Instruction] = []
        self._ops: dict[Instruction, tf.Operation] = {}
        self._instructions: dict[tf.Operation, Instruction] = {}
        self._read(self._graph.get_operations())

    def _read(self, ops: Sequence[tf.Operation]) -> list[Instruction]:
        added = []
        for op in ops:
            terms = entry_for(op.type).terms
            new = Instruction(
                op.type,
                graphs.noted_layer(op),
                has_body=op.type in graphs.CONTAINERS,
                has_effects=effect_of(op.type, op) is not None,
                terms=terms and terms(Op(plain_node(op), (), self._walker)),
            )
            new.outputs += [
                Value(new, index, key_of(y), static_dims(y), y.dtype, _saved_in(y))
                for index, y in enumerate(op.outputs)
            ]
            self._ops[new], self._instructions[op] = op, new
            added.append(new)
        self.instructions += added
        for new, op in zip(added, ops, strict=True):  # A loop may read an op that was made later.
            new.inputs += map(self.value_of, op.inputs)
        return added

    def _read_the_rest(self) -> list[Instruction]:
        return self._read(self._graph.get_operations()[len(self.instructions) :])

    def instruction_of(self, op: tf.Operation) -> Instruction:
        return self._instructions[op]

    def value_of(self, tensor: tf.Tensor) -> Value:
        return self.instruction_of(tensor.op).outputs[tensor.value_index]

    def node_of(self, op: Instruction) -> Node:
        return plain_node(self._ops[op])

    def _tensors(self, values: Iterable[Value]) -> list[tf.Tensor]:
        return [self._ops[each.maker].outputs[each.index] for each in values]

    def copy(
        self, ops: Collection[Instruction], given: Mapping[Value, Value], after: Sequence[Value]
    ) -> list[Instruction]:
        """A copy of each op, which waits for `after`, and reads `given` values or other copies."""
        made, waits = [], self._tensors(after)

        def run(node: Node, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
            made.append(rewiring.clone(node.op, inputs, waits))
            return made[-1].outputs

        read = {x: given[x] for op in ops for x in op.inputs if x in given}
        values = dict(zip((x.key for x in read), self._tensors(read.values()), strict=True))
        evaluate(plain_nodes(map(self._ops.get, ops)), values, run)
        added = self._read(made)
        for op, copy in zip(ops, made, strict=True):
            rewiring.order_like(copy, self._ops[op], self._writers_of(op.variables))
        return added

    def _writers_of(self, variables: Sequence[Value]) -> list[tf.Operation]:
        users = itertools.chain(*(each.consumers() for each in self._tensors(variables)))
        return [op for op in users if self.instruction_of(op).has_effects]

    def redirect(self, op: Instruction, index: int, value: Value) -> None:
        """Makes `op` read `value` as its input number `index`."""
        rewiring.redirect(self._ops[op], index, *self._tensors([value]))
        op.inputs[index] = value

    def held_back(
        self, values: Sequence[Value], after: Sequence[Value]
    ) -> tuple[list[Value], list[Instruction]]:
        """The same values, which XLA can't use before it has the last one, and the ops for that."""
        held = declared.held_back(self._tensors(values), self._tensors(after), self._walker)
        added = self._read_the_rest()
        return list(map(self.value_of, held)), added

    def tied(self, value: Value, after: Value) -> Value:
        """The same value, by way of arithmetic that XLA can't do before it has `after`."""
        (tensor,) = xla.tied(self._tensors([value]), self._tensors([after]))
        self._read_the_rest()
        return self.value_of(tensor)
