"""Giving activations and norms one rule each, on the accelerator's path in a graph."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator

import tensorflow as tf

from mixedgrad._fusion import curves, norm_finder
from mixedgrad._half_kernels.kernel_choice import kernels_for
from mixedgrad._record.chains import Chains
from mixedgrad._rules import Options, Step
from mixedgrad._tf import xla


def _parts_of(joins: dict[int, int], steps: list[Step]) -> set[int]:
    """The keys between each join and its curve's input.

    A join's two terms may nearly cancel. On the general path they have the same rounded values in
    them, and so do their errors, but not if only one term is fused.
    """
    bases = dict(joins)
    for node in (step.node for step in reversed(steps)):
        for base in [bases[key] for key in node.output_keys if key in bases]:
            bases |= {key: base for key in node.input_keys if key != base}
    return set(bases)


def fused(
    steps: Iterable[Step],
    sources: Container[int],
    options: Options,
    is_watched: Callable[[tf.Tensor], bool],
) -> Iterator[Step]:
    """The steps, with the last op of each activation or norm standing for all of its ops.

    The others stay, for any use of their results elsewhere. With none, they get no cotangent.
    `is_watched` says whether an outer tape follows a tensor.
    """

    def number_in(tensor: tf.Tensor) -> float | None:
        value = tf.get_static_value(tensor) if tensor.shape.rank == 0 else None
        is_plain = value is not None and math.isfinite(value) and not is_watched(tensor)
        return float(value) if is_plain else None  # type: ignore[arg-type]

    too_steep: dict[int, int] = {}
    finders: list[Callable[[Step], Step | None]] = [
        functools.partial(curves.fused, Chains(sources), number_in, too_steep)
    ]
    if xla.is_available():
        finders.append(norm_finder.NormFinder(sources, number_in).fused)
    pairs = [(step, [each for finder in finders if (each := finder(step))]) for step in steps]
    general = _parts_of(too_steep, [step for step, _ in pairs])
    for step, found in pairs:
        is_free = general.isdisjoint(step.node.output_keys)
        if found and is_free and kernels_for(step.node, options) != "float32":
            node, needs = found[0]
            yield Step(dataclasses.replace(node, checkpoint=step.node.checkpoint), needs)
        else:
            yield step
