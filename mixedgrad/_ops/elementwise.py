"""Making an elementwise op's whole entry from its slopes."""

import functools
from typing import Any

from mixedgrad._rules import Rerun, Rule, Saves, example_axis, register, slicing
from mixedgrad._rules.linear import transposed
from mixedgrad._rules.slopes import CurvePart, Slope, forward_by, pullback_by
from mixedgrad._rules.stock import stock
from mixedgrad._vectorize import batching

_COMPLEX: dict[str, Rule] = {"pullback": stock, "forward": transposed}


def _if_real(own: Rule, otherwise: Rule) -> Rule:
    return lambda op, *vectors: (otherwise if op.outputs[0].dtype.is_complex else own)(op, *vectors)


def elementwise(
    op_types: str,
    *slopes: Slope,
    curve_inputs: int = 0,
    costly: bool = False,
    real_valued: bool = False,
    real_only: bool = False,
    **fields: Any,
) -> None:
    """Registers ops (their types separated by spaces) that have a slope for each input.

    An op may be part of a curve if no more than its first `curve_inputs` inputs vary. If it is
    `real_valued` on complex inputs, it changes by the real part of what its slopes give. If
    they hold for `real_only`, complex tensors get TensorFlow's rule.
    """
    defaults: dict[str, Any] = {
        "pullback": functools.partial(pullback_by, slopes, real_valued=real_valued),
        "forward": functools.partial(forward_by, slopes, real_valued=real_valued),
        "saves": Saves.INPUTS if any(map(callable, slopes)) else Saves.SHAPES,
        "batching": batching.elementwise,
        "axis": example_axis.elementwise,
        "slicing": slicing.ANY,
        "rerun": Rerun.FUSED,
        "curve": CurvePart(slopes[:curve_inputs], costly) if curve_inputs else None,
    }
    if real_only:
        defaults |= {name: _if_real(defaults[name], other) for name, other in _COMPLEX.items()}
    register(*op_types.split(), **defaults | fields)
