"""From a linearization to its Jacobians: checking the request, and choosing how to compute it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mixedgrad import _host_memory
from mixedgrad._checks import is_number, require, require_flags
from mixedgrad._dtypes import all_finite
from mixedgrad._jacobians import cache, modes
from mixedgrad._jacobians.linearization import Linearization
from mixedgrad._jacobians.sweeps import Limits
from mixedgrad._memory.checkpoints.restoring import all_restored
from mixedgrad._shapes import as_vector, join, shape_of
from mixedgrad._sources import Leaf
from mixedgrad._vectorize.chunks import DEFAULT_MAX_BYTES, announce_loop


class TooLargeError(MemoryError, ValueError):
    """The result would not fit in memory."""


def _positive(name: str, value: Any) -> None:
    number = is_number(value) or (tf.is_tensor(value) and value.shape == [])
    is_valid = value is None or (number and value >= 1)
    require(is_valid, "be None or a number of at least 1, such as 2**30", **{name: value})


@dataclasses.dataclass(frozen=True)
class Request:
    mode: str
    limits: Limits
    per_example: bool = False

    @classmethod
    def checked(
        cls,
        mode: str = "auto",
        max_bytes: int | None = None,
        vectorize: bool = True,
        parallel_iterations: int | None = None,
    ) -> "Request":
        is_known = mode in ("auto", "reverse", "forward")
        require(is_known, "be 'auto', 'reverse' or 'forward'", mode=mode)
        require_flags(experimental_use_pfor=vectorize)
        _positive("parallel_iterations", parallel_iterations)
        _positive("max_bytes", max_bytes)
        rows = parallel_iterations and int(min(parallel_iterations, 2**30))
        limits = Limits(vectorize, rows, int(min(max_bytes or DEFAULT_MAX_BYTES, 2**62)))
        return cls(mode, limits)

    def static_shape(self, target: Any, source: Any) -> tf.TensorShape:
        return target.shape.concatenate(source.shape[int(self.per_example) :])

    def shape(self, target: Leaf, source: Leaf) -> tf.Tensor:
        return as_vector(
            join(shape_of(target.tensor), shape_of(source.tensor)[int(self.per_example) :])
        )


def require_room(request: Request, target: Any, sources: Sequence[Any]) -> None:
    """Refuses a result that is larger than the machine's memory."""
    shapes = [request.static_shape(target, source) for source in sources]
    size = sum(
        (shape.num_elements() or 0) * source.dtype.size
        for shape, source in zip(shapes, sources, strict=True)
    )
    available = _host_memory.total_bytes() if size > 2**28 else None
    if available is not None and size > available:
        raise TooLargeError(
            f"A Jacobian must fit in memory ({available / 2**30:,.1f} GiB here). Received: one of "
            f"{size / 2**30:,.1f} GiB, shaped {', '.join(map(str, shapes))}. Use batch_jacobian "
            "if examples are independent, vjp, jvp or hvp for products with it, or "
            "penalties.squared_jacobian_norm with projections for its norm."
        )


def _shaped(linear: Linearization, request: Request) -> list[tf.Tensor | None]:
    (target,) = linear.targets
    flat = modes.in_mode(linear, request.mode, request.limits, per_example=request.per_example)
    results = []
    for result, source in zip(flat, linear.sources, strict=True):
        shaped = None if result is None else tf.reshape(result, request.shape(target, source))
        if shaped is not None and not tf.executing_eagerly():
            shaped.set_shape(request.static_shape(target, source))
        results.append(shaped)
    return results


def _eagerly(linear: Linearization, request: Request) -> Sequence[tf.Tensor | None]:
    rows = linear.targets[0].shape[int(request.per_example) :].num_elements()
    if rows == 1 or not request.limits.vectorize or linear.is_checked:
        return _shaped(linear, request)
    try:
        return cache.run_traced(lambda traced: _shaped(traced, request), request, linear)
    except modes.RefusedError:
        raise
    except Exception as error:  # A user's rule can fail on a symbolic tensor in any way at all.
        if not linear.is_opaque():
            raise
        results = _shaped(linear, request)
        announce_loop(f"a custom gradient runs only eagerly ({type(error).__name__} when traced)")
        return results


def _in_best_mode(linear: Linearization, request: Request) -> Sequence[tf.Tensor | None]:
    compute = _eagerly if tf.executing_eagerly() else _shaped
    if request.mode != "auto":
        return compute(linear, request)
    in_reverse = functools.partial(compute, linear, dataclasses.replace(request, mode="reverse"))
    if not modes.forward_is_best(linear, per_example=request.per_example):
        return in_reverse()
    try:
        results = compute(linear, request)
        if not tf.executing_eagerly() or all_finite(results):  # A graph's can't be looked at.
            return results
        reason = "it holds an inf or NaN, which forward mode may put elsewhere"
    except tf.errors.OpError as error:  # A device may lack a kernel, in float32 or for many rows.
        reason = f"forward mode raised {type(error).__name__}"
    results = in_reverse()
    modes.announce_reverse(reason)
    return results


def _as_it_is_now(source: Leaf) -> Leaf:
    """A variable may be declared with a shape such as [None]."""
    if source.shape.is_fully_defined():
        return source
    return dataclasses.replace(source, shape=tf.TensorShape(shape_of(source.tensor)))


def jacobians(linear: Linearization, request: Request) -> list[tf.Tensor | None]:
    """The Jacobian of the one target by each source, in its dtype; `None` if unconnected."""
    linear = dataclasses.replace(linear, steps=all_restored(linear.steps, linear.walk))
    if tf.executing_eagerly():
        linear = dataclasses.replace(linear, sources=list(map(_as_it_is_now, linear.sources)))
    (target,) = linear.targets
    reached = {target.key}.union(*(node.input_keys for node, _ in linear.steps))
    results: dict[int | None, tf.Tensor | None] = {}
    sources = []
    for source in linear.sources:
        if source.key in reached and request.static_shape(target, source).num_elements() == 0:
            results[source.key] = tf.zeros(request.shape(target, source), source.dtype)
        elif source.key in reached and source.key not in results:
            results[source.key] = None
            sources.append(source)
    if sources:
        # Contractions stay in float32: one scale can't serve rows and examples of any size.
        walk = linear.walk.with_options(kernels="float32")
        pruned = dataclasses.replace(linear, walk=walk, sources=sources)
        computed = _in_best_mode(pruned, request)
        results.update(zip((source.key for source in sources), computed, strict=True))
    return [results.get(source.key) for source in linear.sources]
