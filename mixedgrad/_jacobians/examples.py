"""Mapping a function of one example over a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._jacobians.batching import run_batched
from mixedgrad._jacobians.program import NotVectorizableError, Program
from mixedgrad._jacobians.rows import announce_loop
from mixedgrad._rules.batching import Rows
from mixedgrad._shapes import dims_of
from mixedgrad._tf import composites

_Function = Callable[..., Sequence[tf.Tensor | None]]


def _in_graph(
    function: _Function, batch: Sequence[tf.Tensor], traced: list[tf.Graph]
) -> list[tf.Tensor | None]:
    """Adds to `traced` the graph of one example."""
    examples = [tensor[:, None] for tensor in batch]
    program = Program.trace(function, [tf.TensorSpec(x.shape[1:], x.dtype) for x in examples])
    traced.append(program.graph)
    try:
        rows = run_batched(program, [Rows(x) for x in examples], dims_of(batch[0])[0])
        return [None if each is None else each.along(0) for each in rows]
    except NotVectorizableError as reason:
        announce_loop(reason)
    present = [index for index, output in enumerate(program.outputs) if output is not None]

    def one(example: Sequence[tf.Tensor]) -> list[Any]:
        outputs = function(*example)
        return [outputs[index] for index in present]

    dtypes = [output.dtype for output in program.outputs if output is not None]
    stacked = tf.map_fn(one, examples, fn_output_signature=dtypes, parallel_iterations=1)
    by_index = dict(zip(present, stacked, strict=True))
    return [by_index.get(index) for index in range(len(program.outputs))]


def map_examples(function: _Function, batch: Sequence[tf.Tensor]) -> list[tf.Tensor | None]:
    """Stacks `function`'s dense results over the examples, each given to it as a batch of one."""
    if not tf.executing_eagerly():
        return _in_graph(function, batch, [])
    # Traced on every call: nothing tells us when what `function` closes over has changed.
    inner: list[tf.Graph] = []
    traced = tf.function(lambda *tensors: _in_graph(function, tensors, inner), autograph=False)
    try:
        concrete = traced.get_concrete_function(*batch)
    except (AttributeError, NotImplementedError, TypeError) as error:  # It needs eager values.
        rows = [function(*(x[i : i + 1] for x in batch)) for i in range(batch[0].shape[0])]
        announce_loop(f"the function runs only eagerly ({type(error).__name__} when traced)")
        return [None if each[0] is None else tf.stack(each) for each in zip(*rows, strict=True)]
    for graph in (*inner, concrete.graph):
        composites.release_custom_gradients_with(concrete.graph, graph)
    return list(concrete(*batch))
