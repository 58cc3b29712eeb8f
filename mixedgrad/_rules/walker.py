"""What a rule can ask of the backward walk, and the options that the walk runs with."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from mixedgrad._rules.node import Node, Step

Adjoint = Any  # A tensor, `IndexedSlices`, `Scaled`, or `None` for zero.
Pullback = Callable[[Sequence[Adjoint]], list[Adjoint]]


@dataclasses.dataclass(frozen=True)
class Options:
    """How a walk runs its rules."""

    rescale: bool = True
    kernels: str = "float32"
    # Whether the adjoint of a list of half tensors holds float32.
    wide_lists: bool = True
    # Whether the pullback is about to be transposed, so that a rule must be linear or refuse.
    linear_only: bool = False
    # Whether the walk has passed an op whose slope may be infinite.
    past_steep_op: bool = False
    # Whether one of those was a root, whose result is at its least where its slope is infinite.
    past_root: bool = False

    @property
    def is_for_cpu(self) -> bool:
        """A guess that affects only speed. With no accelerator, "auto" has become "float32"."""
        return self.kernels in ("float32", "emulated")


class Visit(NamedTuple):
    """One step of a walk in a graph, and the position of the first op that its rule made."""

    node: Node
    cotangents: Sequence[Adjoint]
    start: int


class NoForwardModeError(ValueError):
    """Says why forward mode can't be used on a path."""


class Walker(Protocol):
    """The walk, for rules that must differentiate something themselves."""

    @property
    def options(self) -> Options: ...

    def run(
        self,
        steps: list[Step],
        seeds: Iterable[tuple[Any, Adjoint]],
        sources: Sequence[Any],
        declined: set[tuple[int, int]] | None = None,
        visits: list[Visit] | None = None,
    ) -> list[Adjoint]: ...

    def with_options(self, **changes: Any) -> "Walker": ...

    def plain(self) -> "Walker":
        """A walker with the default options, which keeps no tape alive."""

    def pull_through(
        self, graph: Any, targets: Sequence[Any], sources: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Adjoint]:
        """Walks a whole function graph."""

    def push_through(
        self, graph: Any, inputs: Sequence[Any], tangents: Sequence[Any]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor | None]]:
        """Runs a function graph's ops again, and returns its outputs and their tangents."""

    def vjp(
        self, function: Callable[[], Sequence[Any]], sources: Sequence[Any]
    ) -> tuple[Sequence[Any], Pullback]:
        """Records a call, and returns its flat outputs and their pullback."""

    def jvp(
        self, function: Callable[[], Sequence[Any]], sources: Sequence[Any], tangents: Sequence[Any]
    ) -> list[tf.Tensor | None]:
        """Records a call, and returns the tangents of its flat outputs."""

    def transposed(self, step: Step, tangents: Sequence[Any]) -> list[tf.Tensor | None]:
        """The tangents of one op's outputs, from the derivative of its pullback."""

    def is_recorded(self) -> bool:
        """Whether another tape will differentiate what the rules compute."""
