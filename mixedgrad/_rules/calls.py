"""Called `tf.function`s.

TensorFlow builds their backward functions around our walk. It gives those the dtypes of the
forward function, so an adjoint is rounded once where it crosses the call's boundary.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import cast, rounded
from mixedgrad._rules import lists
from mixedgrad._rules.bodies import differentiated_by
from mixedgrad._rules.op import Adjoint, NotLinearError, Op, Walker
from mixedgrad._rules.table import rule
from mixedgrad._rules.zeros import dense_or_zeros, value_dtype
from mixedgrad._tf import graphs, runtime


@contextlib.contextmanager
def _functions_built_by(walker: Walker) -> Iterator[None]:
    def whole_function(graph: Any, targets: Any, sources: Any, cotangents: Any) -> list[Adjoint]:
        inner = walker
        if any(lists.is_half_list(tensor) for tensor in (*targets, *sources)):
            inner = walker.with_options(wide_lists=False)
        adjoints = inner.pull_through(graph, targets, sources, cotangents)
        return [
            None if adjoint is None else rounded(adjoint, value_dtype(source))
            for adjoint, source in zip(adjoints, sources, strict=True)
        ]

    with differentiated_by(whole_function):
        yield


@contextlib.contextmanager
def prepared_for_our_walk(function: Any, walker: Walker) -> Iterator[Any]:
    """A stand-in to call for a concrete function that an eager tape is about to record."""
    with _functions_built_by(walker):
        yield graphs.twin_function(function, walker.options)


def _at_boundary(op: Op, cotangent: Adjoint, output: Any) -> Any:
    narrow = dataclasses.replace(op.walker.options, wide_lists=False)
    dense = dense_or_zeros(cotangent, output, narrow)
    return cast(dense, value_dtype(output))


@rule(*graphs.CALLS, raw=True)
def _call_in_graph(op: Op, *cotangents: Adjoint) -> Any:
    call = op.node.op
    assert call is not None
    given = [*cotangents, *[None] * (len(call.outputs) - len(cotangents))]
    seeds = [
        _at_boundary(op, cotangent, output)
        if cotangent is not None or (output.dtype != tf.resource and runtime.is_trainable(output))
        else None
        for cotangent, output in zip(given, call.outputs, strict=True)
    ]
    with _functions_built_by(op.walker):
        return graphs.twin_call_gradient(call, op.walker.options)(call, *seeds)


@rule("Call", inputs=(), outputs=True, raw=True)
def _prepared_call(op: Op, *cotangents: Adjoint) -> Any:
    """A call whose backward function was built before it ran."""
    name, skipped = op.node.attrs
    if op.walker.options.linear_only or op.walker.options.complete:
        for inner in graphs.nested_nodes([name]):
            if "_gradient_op_type" in inner.attr or inner.op == "EagerPyFunc":
                raise NotLinearError(f"the called function {name} holds a custom gradient")
    backward = op.node.backward
    if not backward.outputs:
        return backward.structured_outputs
    seeds = [
        _at_boundary(op, cotangent, output)
        for index, (cotangent, output) in enumerate(zip(cotangents, op.outputs, strict=True))
        if index not in skipped
    ]
    return graphs.call_flat(backward, seeds, list(op.node.captured))
