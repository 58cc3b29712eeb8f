"""Gradient rules, by op family. An op that has none here runs TensorFlow's, in float32."""

from mixedgrad._dtypes import HALF
from mixedgrad._rules import (  # noqa: F401 (importing a family registers it)
    activations,
    arithmetic,
    calls,
    carrying,
    contractions,
    control_flow,
    curves,
    custom,
    lists,
    movement,
    norms,
    py_function,
    second_order,
)
from mixedgrad._rules.node import Node
from mixedgrad._rules.table import DEFAULT, HALF_RULES, RULES, Rule, rule, stock_in_float32

# These take `None` for the outputs that exist only to serve their own backward pass.
rule(
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
    *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"),
    outputs=True,
    optional=True,
)(stock_in_float32)


def rule_for(node: Node) -> Rule:
    if node.type in HALF_RULES and node.outputs[0].dtype in HALF:
        return HALF_RULES[node.type]
    return RULES.get(node.type, DEFAULT)
