"""The table of rules, and the way in which TensorFlow's own are run."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

from mixedgrad._dtypes import HALF
from mixedgrad._rules.op import Op
from mixedgrad._rules.walker import Adjoint
from mixedgrad._tf import runtime

RuleFunction = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Rule:
    """`function(op, *cotangents)` returns an adjoint for each input.

    Cotangents of half tensors arrive as float32, and adjoints should leave as float32.

    Attributes:
        inputs: The inputs whose values the rule reads, or `None` for all. An eager tape keeps
            only the shapes of the others.
        outputs: Whether it reads the values of the outputs.
        raw: Whether it takes cotangents as they are. If not, sparse ones are made dense and
            missing ones become zeros.
        optional: Whether it takes `None` for a missing cotangent of any output but the first.
    """

    function: RuleFunction
    inputs: Container[int] | None = None
    outputs: bool = False
    raw: bool = False
    optional: bool = False


RULES: dict[str, Rule] = {}
HALF_RULES: dict[str, Rule] = {}


def rule(
    *op_types: str, table: dict[str, Rule] = RULES, **traits: Any
) -> Callable[[RuleFunction], RuleFunction]:
    """Registers a rule. One in `HALF_RULES` takes precedence for ops with a half output."""

    def register(function: RuleFunction) -> RuleFunction:
        table.update(dict.fromkeys(op_types, Rule(function, **traits)))
        return function

    return register


def _registered(op_type: str) -> RuleFunction | None:
    function = runtime.registered_gradient(op_type)
    # A backward kernel that is marked as not differentiable would drop a second-order term.
    if function is None and op_type.endswith(("Grad", "Gradient")):
        raise LookupError(op_type)
    return function


def stock(op: Op, *cotangents: Adjoint) -> Any:
    """Runs TensorFlow's rule on the op as given."""
    try:
        function = _registered(op.type)
    except LookupError:
        name = "" if op.node.op is None else f" ({op.node.op.name})"
        raise LookupError(
            f"Every op between a source and a target needs a gradient. Received: {op.type}{name}, "
            "for which TensorFlow defines none. Wrap it in tf.custom_gradient to give it one, or "
            "in tf.stop_gradient to treat its result as a constant."
        ) from None
    return [None] * len(op.inputs) if function is None else function(op, *cotangents)


def stock_in_float32(op: Op, *cotangents: Adjoint) -> Any:
    """Runs TensorFlow's rule with every half tensor widened, so that whatever it sums is wide."""
    node = op.node
    if any(value.dtype in HALF for value in (*node.inputs, *node.outputs)):
        op = op.widened(cotangents)
    return stock(op, *cotangents)


DEFAULT = Rule(stock_in_float32, outputs=True)

# TensorFlow registers a function for these, but it returns nothing.
_STEPS = frozenset(
    {"ArgMax", "ArgMin", "Ceil", "Floor", "FloorDiv", "Rint", "Round", "TruncateDiv"}
)
_LIST_QUERIES = frozenset({"TensorListElementShape", "TensorListLength"})
# The result of these doesn't change with a small change of the input's values, by nature.
# For other ops, TensorFlow's "not differentiable" can mean that nobody wrote the rule.
LOCALLY_CONSTANT = _STEPS | _LIST_QUERIES | {"OnesLike", "StopGradient", "ZerosLike"}


def blocks_gradient(op_type: str) -> bool:
    """Whether no adjoint passes through ops of this type."""
    if op_type in LOCALLY_CONSTANT:
        return True
    try:
        return op_type not in RULES and _registered(op_type) is None
    except LookupError:
        return False
