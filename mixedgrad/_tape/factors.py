"""What a target was multiplied by at the end, such as a loss scale or a loss's weight."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from mixedgrad._rules import Step, entry_for
from mixedgrad._tf import graphs

_PRODUCTS, _QUOTIENTS = ("Mul", "MulNoNan"), ("Div", "DivNoNan", "RealDiv")
_SUMS_AND_COPIES = frozenset(
    {"AddN", "AddV2", "Cast", "ExpandDims", "Identity", "Mean", "Neg", "Pack", "Reshape"}
    | {"SelectV2", "Squeeze", "Sub", "Sum"}
)


class Factors(NamedTuple):
    """They don't depend on a source. `hidden`: a call, a loop or a branch may hold more."""

    multipliers: list[tf.Tensor]
    divisors: list[tf.Tensor]
    hidden: bool


def last_factors(steps: Sequence[Step], targets: Iterable[int | None]) -> Factors:
    """Goes back from the targets for as long as they are only scaled and summed."""
    multipliers, divisors, hidden, pending = [], [], False, set(targets)
    for node, needs in reversed(steps):
        if not pending:
            break
        if pending.isdisjoint(node.output_keys):
            continue
        pending.difference_update(node.output_keys)
        if node.type in _PRODUCTS and not all(needs):
            multipliers.append(node.inputs[int(needs[0])])
        elif node.type in _QUOTIENTS and not needs[1]:
            divisors.append(node.inputs[1])
        elif node.type not in _SUMS_AND_COPIES:
            entry = entry_for(node.type)
            hidden |= node.type in graphs.CONTAINERS or entry.opaque or entry.body is not None
            continue
        pending.update(key for key, need in zip(node.input_keys, needs, strict=True) if need)
    return Factors(multipliers, divisors, hidden)
