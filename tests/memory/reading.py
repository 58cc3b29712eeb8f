"""Reading from a traced step what its backward pass keeps, without the planner's help."""

import re

import tensorflow as tf

from mixedgrad._tf import graphs

SHAPES = ("Shape", "ShapeN", "Size", "Rank")


def mark():
    """Call between the forward pass and the backward pass."""
    tf.no_op(name="backward")


def kept_bytes(function, *args):
    """Of the forward pass's results whose values the step's later, live ops read."""
    graph = tf.function(function, autograph=False).get_concrete_function(*args).graph
    ops = graph.get_operations()
    later = set(ops[ops.index(graph.get_operation_by_name("backward")) :])
    kept, seen, pending = {}, set(), [y.op for y in graph.outputs]
    while pending:
        op = pending.pop()
        if op in later and op not in seen and op.type not in SHAPES:
            seen.add(op)
            pending += [x.op for x in op.inputs]
            for x in op.inputs:
                while x.op.type in ("Identity", "Reshape"):
                    x = x.op.inputs[0]
                if x.op not in later and x.op.type not in ("Placeholder", "ReadVariableOp"):
                    kept[x.name] = (x.shape.num_elements() or 0) * x.dtype.size
    return sum(kept.values())


def compiled_products(function, *args):
    """How many survive XLA's merging of equal ops."""
    compiled = tf.function(function, jit_compile=True, autograph=False)
    text = compiled.experimental_get_compiler_ir(*args)(stage="optimized_hlo")
    return len(re.findall(r" dot\(", text))


def live_ops(graph):
    """Those that its results or its effects need, with the ops of their bodies."""
    seen, pending = set(), [y.op for y in graph.outputs] + list(graph.control_outputs)
    while pending:
        op = pending.pop()
        if op not in seen:
            seen.add(op)
            pending += [x.op for x in op.inputs] + list(op.control_inputs)
            yield op
            for inner in graphs.inner_graphs(op) if op.type in graphs.CONTAINERS else ():
                yield from live_ops(inner)


def largest(graph):
    """The most elements in any tensor that a traced function computes."""
    made = (op for op in live_ops(graph) if op.type not in ("Const", "Placeholder"))
    return max(y.shape.num_elements() or 0 for op in made for y in op.outputs)


def loops_in(graph):
    return sum(op.type in graphs.LOOPS for op in live_ops(graph))
