"""From a linearization to its Jacobians: checking the request, and choosing how to compute it."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._core.walk import prune
from mixedgrad._jacobians import cache, independence
from mixedgrad._jacobians.linear import End, Linearization
from mixedgrad._jacobians.rows import DEFAULT_MAX_BYTES, Limits, Sweep, announce_loop
from mixedgrad._rules.walker import NoForwardModeError
from mixedgrad._shapes import as_vector, join, shape_of
from mixedgrad._tf import graphs


class TooLargeError(MemoryError, ValueError):
    """The result would not fit in memory."""


class _ForwardModeError(ValueError):
    """Forward mode was asked for where it isn't valid."""


def _positive(name: str, value: Any) -> None:
    if value is not None and (isinstance(value, bool) or not value >= 1):
        raise ValueError(f"`{name}` must be None or at least 1. Received: {name}={value!r}.")


@dataclasses.dataclass(frozen=True)
class Request:
    per_example: bool
    mode: str
    limits: Limits

    @classmethod
    def checked(
        cls,
        *,
        per_example: bool = False,
        mode: str = "auto",
        vectorize: bool = True,
        parallel_iterations: int | None = None,
        max_bytes: int | None = None,
    ) -> "Request":
        if mode not in ("auto", "reverse", "forward"):
            raise ValueError(
                f"`mode` must be 'auto', 'reverse' or 'forward'. Received: mode={mode!r}."
            )
        _positive("parallel_iterations", parallel_iterations)
        _positive("max_bytes", max_bytes)
        limits = Limits(vectorize, parallel_iterations, int(max_bytes or DEFAULT_MAX_BYTES))
        return cls(per_example, mode, limits)

    def static_shape(self, target: Any, source: Any) -> tf.TensorShape:
        return target.shape.concatenate(source.shape[int(self.per_example) :])

    def shape(self, target: End, source: End) -> tf.Tensor:
        return as_vector(
            join(shape_of(target.value), shape_of(source.value)[int(self.per_example) :])
        )


def _machine_bytes() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # Not in a container, or one with no limit.
        total = min(total, int(pathlib.Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def require_room(request: Request, target: Any, sources: Sequence[Any]) -> None:
    """Refuses a result that is larger than the machine's memory."""
    shapes = [request.static_shape(target, source) for source in sources]
    size = sum(
        (shape.num_elements() or 0) * source.dtype.size
        for shape, source in zip(shapes, sources, strict=True)
    )
    available = _machine_bytes() if size > 2**28 else None
    if available is not None and size > available:
        raise TooLargeError(
            f"A Jacobian must fit in memory ({available / 2**30:,.1f} GiB here). Received: one of "
            f"{size / 2**30:,.1f} GiB, shaped {', '.join(map(str, shapes))}. Use batch_jacobian "
            "if examples are independent, vjp, jvp or hvp for products with it, or "
            "penalties.squared_jacobian_norm with projections for its norm."
        )


def _reverse(linear: Linearization, request: Request) -> list[tf.Tensor | None]:
    sweep = Sweep(linear.pull_back, linear.targets[0], linear.sources, request.per_example, False)
    return sweep.run(request.limits)


def _forward(linear: Linearization, request: Request) -> list[tf.Tensor | None]:
    (target,) = linear.targets
    if any(end.dtype.is_complex for end in (target, *linear.sources)):
        raise NoForwardModeError("the source or the target is complex")
    results = []
    for source in linear.sources:
        steps = prune((step.node for step in linear.steps), [target.key], [source.key])
        where = request.per_example and independence.interaction(steps, target.key, source.key)
        if where and source.shape[0] != 1:
            raise NoForwardModeError(f"examples may interact at {where}")
        push = dataclasses.replace(linear, steps=steps, sources=[source]).push_forward
        sweep = Sweep(push, source, [target], request.per_example, True)
        results.extend(sweep.run(request.limits))
    return results


def _forward_is_cheaper(linear: Linearization, request: Request) -> bool:
    skipped = int(request.per_example)
    rows, *columns = (
        end.shape[skipped:].num_elements() for end in (*linear.targets, *linear.sources)
    )
    # Transposing a loop's backward pass runs it twice, and saves both runs' values.
    has_loop = any(node.type in graphs.LOOPS for node, _ in linear.steps)
    return rows is not None and None not in columns and sum(columns) < rows and not has_loop


def _in_best_mode(linear: Linearization, request: Request) -> list[tf.Tensor | None]:
    if request.mode == "forward" or (
        request.mode == "auto" and _forward_is_cheaper(linear, request)
    ):
        try:
            return _forward(linear, request)
        except (NoForwardModeError, LookupError) as reason:
            if request.mode == "forward":
                raise _ForwardModeError(
                    "mode='forward' needs real tensors, linear and differentiable gradient rules "
                    f"and, in batch_jacobian, independent examples. Received: {reason}. "
                    "Use mode='reverse' or 'auto'."
                ) from reason
    return _reverse(linear, request)


def _shaped(linear: Linearization, request: Request) -> list[tf.Tensor | None]:
    (target,) = linear.targets
    results = []
    for result, source in zip(_in_best_mode(linear, request), linear.sources, strict=True):
        shaped = None if result is None else tf.reshape(result, request.shape(target, source))
        if shaped is not None and not tf.executing_eagerly():
            shaped.set_shape(request.static_shape(target, source))
        results.append(shaped)
    return results


def _eagerly(linear: Linearization, request: Request) -> Sequence[tf.Tensor | None]:
    rows = linear.targets[0].shape[int(request.per_example) :].num_elements()
    if rows == 1 or not request.limits.vectorize or linear.walk.checker is not None:
        return _shaped(linear, request)
    try:
        return cache.run_traced(lambda traced: _shaped(traced, request), request, linear)
    except _ForwardModeError:
        raise
    except Exception as error:  # A user's rule can fail on a symbolic tensor in any way at all.
        if not any(node.type in cache.OPAQUE for node, _ in linear.steps):
            raise
        results = _shaped(linear, request)
        announce_loop(f"a custom gradient runs only eagerly ({type(error).__name__} when traced)")
        return results


def jacobians(linear: Linearization, request: Request) -> list[tf.Tensor | None]:
    """The Jacobian of the one target by each source, in its dtype; `None` if unconnected."""
    (target,) = linear.targets
    reached = {target.key}.union(*(node.input_keys for node, _ in linear.steps))
    results: dict[int, tf.Tensor | None] = {}
    sources = []
    for source in linear.sources:
        if source.key in reached and request.static_shape(target, source).num_elements() == 0:
            results[source.key] = tf.zeros(request.shape(target, source), source.dtype)
        elif source.key in reached:
            sources.append(source)
    if sources:
        # Contractions stay in float32: one scale can't serve rows and examples of any size.
        walk = linear.walk.with_options(kernels="float32")
        pruned = dataclasses.replace(linear, walk=walk, sources=sources)
        computed = (_eagerly if tf.executing_eagerly() else _shaped)(pruned, request)
        results.update(zip((source.key for source in sources), computed, strict=True))
    return [results.get(source.key) for source in linear.sources]
