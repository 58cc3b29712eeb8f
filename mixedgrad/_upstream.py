"""Finding all that something depends on, in an order in which it can run."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Vertex = TypeVar("_Vertex", bound=Hashable)


def upstream(
    starts: Iterable[_Vertex], earlier: Callable[[_Vertex], Iterable[_Vertex]]
) -> dict[_Vertex, None]:
    """All that has to run for `starts`, themselves included, each after its `earlier` ones."""
    ordered: dict[_Vertex, None] = {}
    stack, seen = list(starts), set()
    while stack:
        if stack[-1] in seen:
            ordered.setdefault(stack.pop())
        else:
            seen.add(stack[-1])
            stack.extend([each for each in earlier(stack[-1]) if each not in seen])
    return ordered
