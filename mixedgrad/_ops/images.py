"""Resizing."""

from typing import Any

import tensorflow as tf

from mixedgrad._rules import (
    batching,
    example_axis,
)
from mixedgrad._rules.linear import linear, linear_in
from mixedgrad._rules.op import Op
from mixedgrad._rules.registry import Saves, register
from mixedgrad._rules.walker import Adjoint
from mixedgrad._shapes import as_vector, shape_of

_RESIZES = ("ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor")
register(*_RESIZES, forward=linear, batching=batching.per_image(0), axis=example_axis.per_image)


def _resize_again(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    """Resizing is linear, so the transpose of its transpose is the resizing itself."""
    resize = getattr(tf.raw_ops, op.type.removesuffix("Grad"))
    options = {name: bool(op.get_attr(name)) for name in ("align_corners", "half_pixel_centers")}
    return [resize(images=cotangent, size=as_vector(shape_of(op.inputs[0])[1:3]), **options), None]


_AGAIN: dict[str, Any] = {"pullback": _resize_again, "saves": Saves.INPUTS, "forward": linear_in(0)}
register("ResizeBicubicGrad", "ResizeBilinearGrad", **_AGAIN, batching=batching.per_image(0, 1))
register("ResizeNearestNeighborGrad", **_AGAIN, batching=batching.per_image(0))
