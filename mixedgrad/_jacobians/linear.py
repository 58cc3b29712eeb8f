"""The two linear maps whose matrix is the Jacobian: the pullback, and its transpose."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._core.walk import Step, Walk
from mixedgrad._dtypes import wide_dtype
from mixedgrad._shapes import as_vector, shape_of


class End(NamedTuple):
    """A source or a target. `value` gives the shape, and may be a handle or `Dropped`."""

    key: int
    value: Any
    dtype: tf.DType
    shape: tf.TensorShape


def _dense(adjoints: Sequence[Any]) -> list[tf.Tensor | None]:
    return [None if adjoint is None else tf.convert_to_tensor(adjoint) for adjoint in adjoints]


@dataclasses.dataclass(frozen=True)
class Linearization:
    """The pruned record of a computation. Both maps take and return wide, dense tensors."""

    walk: Walk
    steps: list[Step]
    targets: Sequence[End]
    sources: Sequence[End]

    def pull_back(self, *cotangents: tf.Tensor) -> list[tf.Tensor | None]:
        return self._pull_back(self.walk, cotangents)

    def _pull_back(self, walk: Walk, cotangents: Sequence[tf.Tensor]) -> list[tf.Tensor | None]:
        seeds = zip((target.key for target in self.targets), cotangents, strict=True)
        return _dense(walk.run(list(self.steps), seeds, [source.key for source in self.sources]))

    def push_forward(self, *tangents: tf.Tensor | None) -> list[tf.Tensor | None]:
        """Differentiates the pullback by its cotangents, which transposes it.

        Raises:
            NoForwardModeError: A rule on the path may not be linear.
            LookupError: An op in the pullback has no gradient.
        """
        # The value doesn't matter. The addition keeps rules from seeing that it is zero.
        probes = [
            tf.zeros(as_vector(shape_of(target.value)), wide_dtype(target.dtype)) + 0
            for target in self.targets
        ]
        walk = self.walk.with_options(kernels="float32")  # A probe has no size to scale by.
        reached: list[int] = []

        def pulled_back() -> list[tf.Tensor]:
            adjoints = self._pull_back(walk.with_options(linear_only=True), probes)
            reached.extend(i for i, adjoint in enumerate(adjoints) if adjoint is not None)
            return [adjoint for adjoint in adjoints if adjoint is not None]

        transposing = Walk(walk.options).with_options(complete=True)
        _, transposed = transposing.vjp(pulled_back, probes)
        return _dense(transposed([tangents[index] for index in reached]))
