"""Proving that traced ops are linear in some tensors. An op that may not be fails the proof."""

from collections.abc import Iterable

import tensorflow as tf

from mixedgrad._dtypes import DIFFERENTIABLE
from mixedgrad._rules import Node, entry_for
from mixedgrad._taylor import series_rules
from mixedgrad._tf.runtime import key_of


def _is_zero_constant(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "Const" and not tf.get_static_value(tensor).any()


def first_nonlinear(
    ops: Iterable[Node], inputs: Iterable[tf.Tensor], outputs: Iterable[tf.Tensor]
) -> str | None:
    """The type of the op that keeps `outputs` from being linear in `inputs`, if there is one."""
    varying = set(map(key_of, inputs))
    zeros: set[int] = set()

    def is_linear(tensor: tf.Tensor) -> bool:
        return key_of(tensor) in varying or key_of(tensor) in zeros or _is_zero_constant(tensor)

    for op in ops:
        entry = entry_for(op.type)
        rule = series_rules.rule_of(entry)
        moving = [index for index, x in enumerate(op.inputs) if key_of(x) in varying]
        floats = [x for x in op.inputs if x.dtype in DIFFERENTIABLE]
        # An op whose own Taylor rule is `termwise` is linear only in pieces.
        adds = (
            entry.taylor is None and rule is series_rules.termwise and all(map(is_linear, floats))
        )
        if entry.shape_only or not moving:
            if op.type == "ZerosLike" or (adds and floats):
                zeros.update(map(key_of, op.outputs))
            continue
        scales = rule in (series_rules.product, series_rules.guarded_product) and len(moving) == 1
        divides = rule is series_rules.quotient and moving == [0]
        if not (adds or scales or divides) or any(
            y.dtype not in DIFFERENTIABLE for y in op.outputs
        ):
            return op.type
        varying.update(map(key_of, op.outputs))
    return next((y.op.type for y in outputs if not is_linear(y)), None)
