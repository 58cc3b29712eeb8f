"""What a rule is given: a recorded op, seen in float32, and the services of the walk."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from mixedgrad._dtypes import HALF, wide_dtype
from mixedgrad._shapes import as_vector, shape_of
from mixedgrad._tf import runtime

Adjoint = Any  # A tensor, `IndexedSlices`, `Scaled`, or `None` for zero.
Pullback = Callable[[Sequence[Adjoint]], list[Adjoint]]


class Dropped:
    """Stands for an eager tensor whose value no rule needs."""

    __slots__ = ("device", "dims", "dtype")

    def __init__(self, dims: Any, dtype: tf.DType, device: str = "") -> None:
        self.dims, self.dtype, self.device = dims, dtype, device

    def _shape_tuple(self) -> Any:
        return self.dims

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape(self.dims)


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """One recorded op, eager or in a graph."""

    type: str
    input_keys: Sequence[int]
    output_keys: Sequence[int]
    inputs: Sequence[Any]  # Tensors, or `Dropped`.
    outputs: Sequence[Any]
    attrs: Sequence[Any] = ()  # Of an eager op: names and values, alternating.
    op: tf.Operation | None = None
    backward: Any = None  # Of a composite call: the function that came with it.
    captured: Sequence[tf.Tensor] = ()  # Of a called `tf.function`: what `backward` reads.

    def attr(self, name: str) -> Any:
        if self.op is not None:
            return self.op.get_attr(name)
        return runtime.eager_attr(self.type, self.attrs, name)


@dataclasses.dataclass(frozen=True)
class Options:
    """How a walk runs its rules."""

    rescale: bool = True
    kernels: str = "float32"
    # Whether the adjoint of a list of half tensors holds float32.
    wide_lists: bool = True
    # Forward mode needs rules that are linear, and a derivative for every op that they emit.
    linear_only: bool = False
    complete: bool = False


class NotLinearError(ValueError):
    """A walk with `linear_only` or `complete` met an op that it can't vouch for."""


class Walker(Protocol):
    """The walk, for rules that must differentiate something themselves."""

    @property
    def options(self) -> Options: ...

    def with_options(self, **changes: Any) -> "Walker": ...

    def plain(self) -> "Walker":
        """One with float32 kernels, which holds nothing of any tape."""

    def pull_through(
        self, graph: Any, targets: Sequence[Any], sources: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Adjoint]:
        """Walks a whole function graph."""

    def dependencies(self, graph: Any) -> list[set[int]]:
        """For each output of a function graph, the inputs that it can be differentiated by."""

    def vjp(
        self, function: Callable[[], Sequence[Any]], sources: Sequence[Any]
    ) -> tuple[Sequence[Any], Pullback]:
        """Records a call, and returns its flat outputs and their pullback."""

    def is_recorded(self) -> bool:
        """Whether another tape will differentiate what the rules compute."""


class _Widened(Sequence[Any]):
    """Tensors that are cast to float32 only if a rule reads them."""

    def __init__(self, tensors: Sequence[Any], convert: Callable[[Any], tf.Tensor]) -> None:
        self._tensors, self._convert = list(tensors), convert

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if self._tensors[index].dtype in HALF:
            self._tensors[index] = self._convert(self._tensors[index])
        return self._tensors[index]


class Op:
    """A node with the interface of `tf.Operation`, so that TensorFlow's rules can take it too.

    `needs[i]` says whether input `i`'s adjoint is wanted, and `node` has the tensors as recorded.
    """

    def __init__(self, node: Node, needs: Sequence[bool], walker: Walker) -> None:
        self.node, self.needs, self.walker = node, needs, walker
        self.type = node.type
        self.inputs: Sequence[Any] = node.inputs
        self.outputs: Sequence[Any] = node.outputs
        self._wide = False

    @property
    def skip_input_indices(self) -> tuple[int, ...]:
        return tuple(index for index, needed in enumerate(self.needs) if not needed)

    def get_attr(self, name: str) -> Any:
        value = self.node.attr(name)
        return wide_dtype(value) if self._wide and isinstance(value, tf.DType) else value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.node.op, name)

    def widened(self, after: Sequence[Adjoint] = ()) -> "Op":
        """The op as if it had run in float32 on the same values.

        In a graph, the casts wait for the tensors in `after`. Left to itself, the executor
        would run them all at the start, and hold a float32 copy of every activation.
        """

        def convert(value: Any) -> Any:
            if isinstance(value, Dropped):
                return Dropped(value.dims, tf.float32)
            if tf.executing_eagerly():
                return tf.cast(value, tf.float32)
            with tf.control_dependencies([t for t in after if isinstance(t, tf.Tensor)]):
                return tf.cast(value, tf.float32)

        return self._seen_through(convert)

    def widened_shapes(self) -> "Op":
        """The same, for a rule that reads only the shapes and dtypes of half tensors."""
        return self._seen_through(lambda value: tf.zeros(as_vector(shape_of(value))))

    def _seen_through(self, convert: Callable[[Any], tf.Tensor]) -> "Op":
        view = Op(self.node, self.needs, self.walker)
        view.inputs = _Widened(self.node.inputs, convert)
        view.outputs = _Widened(self.node.outputs, convert)
        view._wide = True
        return view
