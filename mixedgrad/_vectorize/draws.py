"""Taking out of one example's program the ops that advance a random generator, or other state.

They are few and small. Run first, once for each example, they leave the rest free of effects. So
the examples get the seeds that a loop would give them, however they are split into chunks.
"""

import dataclasses
from typing import Any

import tensorflow as tf

from mixedgrad._rules.registry import has_effects
from mixedgrad._tf import graphs, op_defs
from mixedgrad._tf.runtime import key_of
from mixedgrad._vectorize.row_program import RowProgram


@dataclasses.dataclass(frozen=True)
class Draws:
    graph: Any
    ops: list[tf.Operation]
    outputs: list[tf.Tensor]  # What the rest reads of their results.

    def run(self, count: Any) -> list[tf.Tensor]:
        """Each output for `count` examples, stacked."""
        if not self.ops:
            return []

        def one(turn: tf.Tensor) -> list[tf.Tensor]:
            values = {key_of(inside): outside for outside, inside in graphs.captures(self.graph)}
            for op in self.ops:
                # Not `copy_op`, of whose writes a guarded step wouldn't hear.
                inputs = [values[key_of(x)] for x in op.inputs]
                made = (
                    op_defs.run(op.type, inputs, op.get_attr) if inputs else graphs.copy_op(op, [])
                )
                values.update(zip(map(key_of, op.outputs), made, strict=False))
            return [turn, *(values[key_of(y)] for y in self.outputs)]

        specs = [
            tf.TensorSpec([], tf.int32),
            *(tf.TensorSpec(y.shape, y.dtype) for y in self.outputs),
        ]
        return tf.map_fn(one, tf.range(count), fn_output_signature=specs, parallel_iterations=1)[1:]


def split(program: RowProgram) -> tuple[Draws, RowProgram]:
    """The rest takes the draws' outputs after its own inputs.

    Nothing is taken out if an effect depends on the example, as batch norm's statistics do.
    """
    effects = [op for op in program.ops if has_effects(op.type)]
    written = {key_of(x) for op in effects for x in op.inputs if x.dtype == tf.resource}
    stateful = {
        *effects,
        *(op for op in program.ops if not written.isdisjoint(map(key_of, op.inputs))),
    }
    needed = set(stateful)
    for op in reversed(program.ops):
        if op in needed:
            needed.update(x.op for x in op.inputs)
    ops = [op for op in program.ops if op in needed]
    rest = [op for op in program.ops if op not in stateful]
    read = [*(x for op in rest for x in op.inputs), *(y for y in program.outputs if y is not None)]
    outputs = list({key_of(x): x for x in read if x.op in stateful}.values())
    is_apart = not any(x.op in needed for x in program.inputs) and all(map(_is_plain, ops))
    if not is_apart or not all(y.shape.is_fully_defined() for y in outputs):
        return Draws(program.graph, [], []), program
    without = dataclasses.replace(program, inputs=[*program.inputs, *outputs], ops=rest)
    return Draws(program.graph, ops, outputs), without


def _is_plain(op: tf.Operation) -> bool:
    return hasattr(tf.raw_ops, op.type) and not any(graphs.called_functions(op.node_def))
