"""Recognizing elementwise ops that all stem from one tensor, the base, as GELU's do.

Together they are one scalar function of it. Fused rules and Taylor mode each have a shortcut there.
"""

from collections.abc import Callable, Container
from typing import Any, Generic, NamedTuple, TypeVar

from mixedgrad._rules import Step

_OfBase = TypeVar("_OfBase")


class Link(NamedTuple, Generic[_OfBase]):
    """A tensor, as a function of the base that has this key."""

    key: int
    base: Any
    function: _OfBase


class Chains(Generic[_OfBase]):
    """Is shown elementwise steps in order. A chain ends at a source, which nothing may bypass."""

    def __init__(self, sources: Container[int] = ()) -> None:
        self._sources = sources
        self._links: dict[int, Link[_OfBase]] = {}

    def follow(
        self, step: Step, start: _OfBase, extend: Callable[[list[Any]], _OfBase | None]
    ) -> Link[_OfBase] | None:
        """The step's result, if all of its needed inputs have one base.

        `start` is a base's function of itself. `extend` gets the function of each needed input and
        `None` for any other, and gives the result's, or `None` to end the chain.
        """
        node = step.node
        links = [
            self._links.get(key) or Link(key, x, start) if needed else None
            for key, x, needed in zip(node.input_keys, node.inputs, step.needs, strict=True)
        ]
        bases = {each.key: each for each in links if each is not None}
        function = extend([each and each.function for each in links]) if len(bases) == 1 else None
        if function is None:
            return None
        link = bases.popitem()[1]._replace(function=function)
        if node.output_keys[0] not in self._sources:
            self._links[node.output_keys[0]] = link
        return link
