"""Why a gradient is `None`, worked out from the marks that a record keeps."""

import bisect
from collections.abc import Container, Sequence

import tensorflow as tf

from mixedgrad._dtypes import DIFFERENTIABLE
from mixedgrad._record.snapshot import Mark, Snapshot
from mixedgrad._rules import entry_for
from mixedgrad._rules.registry import has_pullback
from mixedgrad._sources import Leaf

CONNECTED = "The target is connected to the source: the gradient is not None."


def _cut(mark: Mark, declined: bool) -> str | None:
    """Why no adjoint passes through this op, if none does."""
    entry = entry_for(mark.type)
    if entry.cut is not None:
        return f"{mark.type}: {entry.cut}"
    if mark.dtype is not None and mark.dtype not in (*DIFFERENTIABLE, tf.resource, tf.variant):
        verb = "a cast to" if mark.type == "Cast" else "its result is"
        return (
            f"{mark.type}: {verb} {mark.dtype.name}, and integers, booleans and strings have no "
            "gradient. Stay in floating point."
        )
    if not has_pullback(mark.type):
        return f"{mark.type}: it has no gradient rule. Give it one with tf.custom_gradient."
    return f"{mark.type}: its gradient rule returned None." if declined else None


def _follow(
    marks: Sequence[Mark], source: int, declined: Container[tuple[int, int]]
) -> tuple[dict[int, tuple[int, str | None]], Mark | None]:
    """For each key downstream of `source`, the rank and cause of its best path; and the last op.

    A whole path (rank 0) beats a cut one (1), which beats one that carries only a shape (2).
    """
    paths: dict[int, tuple[int, str | None]] = {source: (0, None)}
    last = None
    for mark in (each for each in marks if not isinstance(each.container, tf.Graph)):
        entry = entry_for(mark.type)
        # An assignment's result is the variable that is its first input.
        outputs = mark.input_keys[:1] if entry.assigns else mark.output_keys
        inputs = mark.input_keys[1:] if entry.assigns else mark.input_keys
        arriving = []
        for key in inputs:
            if key in paths and outputs:
                rank, cause = paths[key]
                cut = _cut(mark, (outputs[0], key) in declined)
                own = 2 if entry.shape_only else int(cut is not None)
                arriving.append((max(rank, own), cause or cut))
        if arriving:
            best = min(arriving, key=lambda path: path[0])
            paths.update((key, best) for key in outputs if key != source)
            last = mark if best[0] == 0 else last
    return paths, last


def explain(
    snapshot: Snapshot, target: Leaf, source: Leaf, declined: Container[tuple[int, int]]
) -> str:
    """`declined` holds the (output, input) keys for which a rule has returned `None`."""
    for role, leaf in (("source", source), ("target", target)):
        if not leaf.differentiable:
            return (
                f"The gradient is None because the {role}'s dtype is {leaf.dtype.name}. "
                "Only floating and complex tensors have gradients: use a float dtype."
            )
    start, end = snapshot.key(source.tensor), snapshot.key(target.tensor)
    if start != end and bisect.bisect(snapshot.boundaries, end) % 2 == 0:
        return (
            "The gradient is None because the target was computed outside the tape, or while it "
            "was stopped. Compute it inside the `with` block."
        )
    paths, last = _follow(snapshot.marks, start, declined)
    if start not in snapshot.tracked and (
        last is not None or end in paths or source.variable is None
    ):
        frozen = source.variable is not None and not source.variable.trainable
        return (
            "The gradient is None because the source is not watched. "
            + ("It is a variable that isn't trainable. " if frozen else "")
            + "Call tape.watch(source) before using it."
        )
    if end in paths:
        cause = paths[end][1]
        if cause is not None:
            return f"The gradient is None because the path from the source ends at {cause}"
        if end not in snapshot.tracked:
            return (
                "The gradient is None because the source was not watched yet when it was used. "
                "Call tape.watch(source) first."
            )
        return CONNECTED
    where = "no op on the tape uses the source" if last is None else f"its path ends at {last.type}"
    return (
        f"The gradient is None because nothing links the source to the target: {where}. Either "
        "the target doesn't depend on it, or the value left TensorFlow there, through .numpy(), "
        "float() or a NumPy call. The tape sees only TensorFlow ops, so it can't tell which. "
        "Use TensorFlow ops, or wrap outside code in mixedgrad.host_call."
    )
