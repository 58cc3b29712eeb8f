"""Giving activations and norms one rule each, on the accelerator's path in a graph."""

import dataclasses
from collections.abc import Container, Iterable, Iterator, Sequence

from mixedgrad._rules import curves, norm_finder
from mixedgrad._rules.kernels import kernels_for
from mixedgrad._rules.node import Node
from mixedgrad._rules.walker import Options
from mixedgrad._tf import xla

_Step = tuple[Node, Sequence[bool]]


def fused(steps: Iterable[_Step], sources: Container[int], options: Options) -> Iterator[_Step]:
    """The steps, with the last op of each activation or norm standing for all of its ops.

    The others stay, for any use of their results elsewhere. With none, they get no cotangent.
    """
    finders = [curves.Finder(sources).fused]
    if xla.is_available():
        finders.append(norm_finder.Finder(sources).fused)
    for step in steps:
        found = [each for finder in finders if (each := finder(*step))]
        if found and kernels_for(step[0], options) != "float32":
            yield dataclasses.replace(found[0][0], checkpoint=step[0].checkpoint), found[0][1]
        else:
            yield step
