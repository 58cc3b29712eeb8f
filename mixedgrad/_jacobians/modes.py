"""Reverse and forward mode, and the choice between them."""

import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from mixedgrad._dtypes import all_finite, cast, wide_dtype
from mixedgrad._jacobians import forward_mode, independence
from mixedgrad._jacobians.linearization import Linearization
from mixedgrad._jacobians.sweeps import Limits, Sweep
from mixedgrad._notices import warn_once
from mixedgrad._record.pruning import flattened
from mixedgrad._rules import NoForwardModeError, Step
from mixedgrad._shapes import as_vector, shape_of, size_of
from mixedgrad._sources import Leaf

Results = Sequence[tf.Tensor | None]


class RefusedError(ValueError):
    """Forward mode was asked for where it isn't valid."""


def _reverse(linear: Linearization, limits: Limits, *, per_example: bool) -> Results:
    return Sweep(
        function=linear.pull_back,
        seeded=linear.targets[0],
        results=linear.sources,
        per_example=per_example,
        forward=False,
    ).run(limits)


def _by_all_sources(linear: Linearization, push: Callable[..., Results], limits: Limits) -> Results:
    """One sweep over the sources laid end to end: one each would repeat the path for each."""
    shapes = [shape_of(source.tensor) for source in linear.sources]
    sizes = list(map(size_of, shapes))
    dtypes = {source.dtype for source in linear.sources}
    dtype = dtypes.pop() if len(dtypes) == 1 else tf.float64 if tf.float64 in dtypes else tf.float32
    whole = tf.zeros(as_vector([sum(sizes)]), dtype)

    def push_forward(vector: tf.Tensor) -> Results:
        parts = zip(
            tf.split(vector, as_vector(sizes), num=len(sizes)), shapes, linear.sources, strict=True
        )
        return push(
            *(cast(tf.reshape(t, as_vector(shape)), wide_dtype(x.dtype)) for t, shape, x in parts)
        )

    (joint,) = Sweep(
        function=push_forward,
        seeded=Leaf.of(whole),
        results=linear.targets,
        per_example=False,
        forward=True,
    ).run(limits)
    pieces = tf.split(joint, as_vector(sizes), axis=1, num=len(sizes))
    return [cast(piece, x.dtype) for piece, x in zip(pieces, linear.sources, strict=True)]


def _why_invalid(linear: Linearization, *, per_example: bool) -> str | None:
    """Why forward mode would give other values than reverse mode."""
    (target,), source = linear.targets, linear.sources[0]
    if any(leaf.dtype.is_complex for leaf in (target, *linear.sources)):
        return "the source or the target is complex"
    where = per_example and independence.interaction(linear.steps, target.key, source.key)
    return f"examples may interact at {where}" if where and source.shape[0] != 1 else None


def _forward(linear: Linearization, limits: Limits, *, per_example: bool) -> Results:
    (target,), source = linear.targets, linear.sources[0]

    def push_forward(*tangents: tf.Tensor) -> Results:
        (pushed,) = linear.push_forward(*tangents)
        # Connected, but with a slope of zero.
        return [cast(target.zeros(), wide_dtype(target.dtype)) if pushed is None else pushed]

    if len(linear.sources) > 1:
        return _by_all_sources(linear, push_forward, limits)
    return Sweep(
        function=push_forward,
        seeded=source,
        results=[target],
        per_example=per_example,
        forward=True,
    ).run(limits)


def announce_reverse(reason: str) -> None:
    warn_once(
        f"mixedgrad computes a Jacobian in reverse mode, which is slower here, because {reason}. "
        "Pass mode='reverse' to go there at once."
    )


def in_mode(linear: Linearization, mode: str, limits: Limits, *, per_example: bool) -> Results:
    """Each source's Jacobian as `Sweep` lays it out. "auto" is forward mode where it is valid."""
    if mode == "forward":
        try:
            if (invalid := _why_invalid(linear, per_example=per_example)) is not None:
                raise NoForwardModeError(invalid)
            return _forward(linear, limits, per_example=per_example)
        except (NoForwardModeError, LookupError) as reason:
            raise RefusedError(
                "mode='forward' needs real tensors, linear and differentiable gradient rules "
                f"and, in batch_jacobian, independent examples. Received: {reason}. "
                "Use mode='reverse' or 'auto'."
            ) from reason
    try:
        has_rules = mode == "auto" and forward_mode.without_rule(linear.steps) is None
        if has_rules and _why_invalid(linear, per_example=per_example) is None:
            return _forward(linear, limits, per_example=per_example)
    except (LookupError, NotImplementedError, TypeError, ValueError) as error:
        results = _reverse(linear, limits, per_example=per_example)  # It may fail in the same way.
        announce_reverse(f"forward mode raised {error!r:.200}")
        return results
    return _reverse(linear, limits, per_example=per_example)


def _has_finite_slopes(linear: Linearization, step: Step) -> bool:
    """Whether an eager step's slopes are finite at the values that it had."""
    node = step.node
    seeds = {
        key: tf.ones(as_vector(shape_of(value)), wide_dtype(value.dtype))
        for key, value in itertools.compress(
            zip(node.input_keys, node.inputs, strict=True), step.needs
        )
    }
    try:
        return all_finite(forward_mode.by_rules(linear.walk, [step], seeds, node.output_keys))
    except LookupError:
        return False


def forward_is_best(linear: Linearization, *, per_example: bool) -> bool:
    """Whether it takes fewer passes, and no slope on the path can be infinite.

    The two modes multiply the same slopes in opposite orders. With an inf and a zero among them
    that changes the result, so then only reverse mode gives reverse mode's values.
    """
    rows, *columns = (
        leaf.shape[int(per_example) :].num_elements() for leaf in (*linear.targets, *linear.sources)
    )
    if rows is None or None in columns or sum(columns) >= rows:
        return False
    return all(
        step.node.op is None and tf.executing_eagerly() and _has_finite_slopes(linear, step)
        for step in filter(forward_mode.is_steep, flattened(linear.steps))
    )
