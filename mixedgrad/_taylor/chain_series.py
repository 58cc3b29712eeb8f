"""Taylor mode's shortcut through elementwise ops that all stem from one tensor, as GELU's do.

Together they are one scalar function of that tensor, the base. So its coefficients are found once,
from a series in one variable, and each direction's terms then pass through it in a single step.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._dtypes import wide_dtype
from mixedgrad._rules import example_axis
from mixedgrad._rules.node import Step
from mixedgrad._rules.registry import Saves, entry_for
from mixedgrad._shapes import as_vector, shape_of
from mixedgrad._taylor.series import Basis, Multiply, Series, constant
from mixedgrad._tf import xla
from mixedgrad._tf.runtime import static_dims

_LONGEST = 24  # A chain's terms are made by recursion.


class _Link(NamedTuple):
    """One tensor of a chain. `scalar` is its series in the base alone."""

    base: Any
    scalar: Series
    length: int = 0
    costly: int = 0  # How many of the ops up to it do more to a term than add or pass it on.


def _moving_keys(step: Step) -> list[Any] | None:
    """Of an elementwise op, whose moving inputs are shaped and typed like its real result."""
    node = step.node
    if entry_for(node.type).axis is not example_axis.elementwise or len(node.outputs) != 1:
        return None
    moving = [index for index, needed in enumerate(step.needs) if needed]
    values = [node.outputs[0], *(node.inputs[index] for index in moving)]
    (dims, dtype), *others = {(static_dims(each), wide_dtype(each.dtype)) for each in values}
    if others or dims is None or not dtype.is_floating:
        return None
    return [node.input_keys[index] for index in moving]


class Chains:
    """Follows one pass over some steps. `known` holds that pass's series, by key."""

    def __init__(self, basis: Basis, known: Mapping[Any, Series]) -> None:
        self._basis, self._known = basis, known
        self._scalar_basis = Basis.up_to((max(map(sum, basis.splits)),))
        self._links: dict[Any, _Link] = {}

    def shortcut(
        self,
        step: Step,
        through: Callable[[Basis, Sequence[Series]], Sequence[Series]],
        multiply: Multiply,
    ) -> Series | None:
        """The result's series, if it saves work. `through` runs the step's own rule."""
        link = self._link(step, through)
        if link is None:
            return None
        self._links[step.node.output_keys[0]] = link
        if link.costly < 2:
            return None
        found = map(link.scalar, self._scalar_basis.splits)
        coefficients = (each if each is None else xla.computed_once(each) for each in found)
        return self._basis.composed(self._known.get(link.base, constant), coefficients, multiply)

    def _link(
        self, step: Step, through: Callable[[Basis, Sequence[Series]], Sequence[Series]]
    ) -> _Link | None:
        node, keys = step.node, _moving_keys(step)
        if not keys:
            return None
        links = {key: self._links.get(key) or _start(key, node.outputs[0]) for key in keys}
        (base, *others) = {each.base for each in links.values()}
        length = 1 + max(each.length for each in links.values())
        if others or length > _LONGEST:
            return None
        inputs = [
            links[key].scalar if needed else constant
            for key, needed in zip(node.input_keys, step.needs, strict=True)
        ]
        made = functools.cache(lambda: through(self._scalar_basis, inputs)[0])
        is_costly = entry_for(node.type).saves is not Saves.SHAPES
        costly = is_costly + sum(each.costly for each in links.values())
        return _Link(base, lambda term: made()(term), length, costly)


def _start(key: Any, like: Any) -> _Link:
    ones = functools.cache(lambda: tf.ones(as_vector(shape_of(like)), wide_dtype(like.dtype)))
    return _Link(key, lambda term: ones() if term == (1,) else None)
