"""Marking elementwise ops and reductions, for TensorFlow to compile each connected group.

The graph keeps its plain ops, so every tape and pass sees what it would have seen. TensorFlow runs
those ops as they are for a shape that is rare, and stops compiling a group whose shapes keep
changing.
"""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from mixedgrad._pieces import permission
from mixedgrad._tf import graphs, xla

# Products, convolutions and pooling keep the kernels that TensorFlow has for them.
_COMPUTING = frozenset(
    """Abs AddN AddV2 All Any BitwiseAnd Cast Equal Greater GreaterEqual IsFinite IsNan Less
    LessEqual LogicalAnd LogicalNot LogicalOr Max Maximum Mean Min Minimum Mul MulNoNan Neg NotEqual
    Pack Pow RealDiv Reciprocal ReluGrad Rsqrt SelectV2 Sqrt Square Sub Sum""".split()  # noqa: SIM905
)
_FREE = frozenset(
    {"Bitcast", "BroadcastTo", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"}
)
# Not int32, which TensorFlow keeps on the host even on a GPU.
_DTYPES = (tf.bfloat16, tf.float16, tf.float32, tf.float64, tf.bool, tf.int64, tf.uint32)


def _is_fusible(op: tf.Operation) -> bool:
    return (op.type in _COMPUTING or op.type in _FREE) and op.outputs[0].dtype in _DTYPES


def _groups(ops: list[tf.Operation]) -> Iterator[set[tf.Operation]]:
    left = set(ops)
    while left:
        group, pending = set(), [left.pop()]
        while pending:
            group.add(op := pending.pop())
            found = left.intersection([*(x.op for x in op.inputs), *op.outputs[0].consumers()])
            left -= found
            pending += found
        yield group


@contextlib.contextmanager
def fused() -> Iterator[None]:
    """Marks the ops that are made inside, if pieces are allowed. A lone op would gain nothing."""
    if not permission.is_given():
        yield
        return
    graph = graphs.current_graph()
    start = graph.num_operations()
    yield
    for group in _groups(list(filter(_is_fusible, graph.get_operations()[start:]))):
        if sum(op.type in _COMPUTING for op in group) > 1:
            constants = {x.op for op in group for x in op.inputs if x.op.type == "Const"}
            for op in group | constants:
                xla.mark_for_compiling(op)


def will_be_fused(tensor: tf.Tensor) -> bool:
    """Whether marked ops on it can be counted on to run compiled: only its batch size varies."""
    return permission.is_given() and tensor.shape[1:].is_fully_defined()
