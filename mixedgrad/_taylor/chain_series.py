"""Taylor mode's shortcut through a chain of elementwise ops, which is one scalar function.

Its coefficients are found once, from a series in one variable. Each direction's terms then pass
through the whole chain in a single step.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._dtypes import wide_dtype
from mixedgrad._record.chains import Chains
from mixedgrad._rules import Saves, Step, entry_for, example_axis
from mixedgrad._shapes import as_vector, shape_of
from mixedgrad._taylor.series import Basis, Multiply, Series, constant
from mixedgrad._tf import xla
from mixedgrad._tf.runtime import static_dims

_LONGEST = 24  # A chain's terms are made by recursion.


class _InTheBase(NamedTuple):
    """One tensor of a chain, as a series in the base alone."""

    series: Series
    length: int = 0
    costly: int = 0  # How many of the ops up to it do more to a term than add or pass it on.


def _is_in_a_chain(step: Step) -> bool:
    """Whether it is elementwise, and its needed inputs are shaped and typed like a real result."""
    node = step.node
    if entry_for(node.type).axis is not example_axis.elementwise or len(node.outputs) != 1:
        return False
    values = [node.outputs[0], *itertools.compress(node.inputs, step.needs)]
    (dims, dtype), *others = {(static_dims(each), wide_dtype(each.dtype)) for each in values}
    return not others and dims is not None and dtype.is_floating


class ChainSeries:
    """Follows one pass over some steps. `known` holds that pass's series, by key."""

    def __init__(self, basis: Basis, known: Mapping[Any, Series]) -> None:
        self._basis, self._known, self._chains = basis, known, Chains[_InTheBase]()
        self._scalar_basis = Basis.up_to((max(map(sum, basis.splits)),))

    def shortcut(
        self,
        step: Step,
        through: Callable[[Basis, Sequence[Series]], Sequence[Series]],
        multiply: Multiply,
    ) -> Series | None:
        """The result's series, if it saves work. `through` runs the step's own rule."""

        def extend(given: list[_InTheBase | None]) -> _InTheBase | None:
            inputs = [constant if each is None else each.series for each in given]
            made = functools.cache(lambda: through(self._scalar_basis, inputs)[0])
            inner = set(filter(None, given))
            length = 1 + max(each.length for each in inner)
            is_costly = entry_for(step.node.type).saves is not Saves.SHAPES
            costly = is_costly + sum(each.costly for each in inner)
            return None if length > _LONGEST else _InTheBase(lambda t: made()(t), length, costly)

        link = self._chains.follow(step, _start(step), extend) if _is_in_a_chain(step) else None
        if link is None or link.function.costly < 2:
            return None
        found = map(link.function.series, self._scalar_basis.splits)
        coefficients = (each if each is None else xla.computed_once(each) for each in found)
        return self._basis.composed(self._known.get(link.key, constant), coefficients, multiply)


def _start(step: Step) -> _InTheBase:
    like = step.node.outputs[0]
    ones = functools.cache(lambda: tf.ones(as_vector(shape_of(like)), wide_dtype(like.dtype)))
    return _InTheBase(lambda term: ones() if term == (1,) else None)
