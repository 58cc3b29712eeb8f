"""Resizing."""

from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import cast, wide_dtype
from mixedgrad._rules import Adjoint, Op, Saves, example_axis, register, rule, slicing
from mixedgrad._rules.linear import linear, linear_in
from mixedgrad._rules.stock import no_rule_error
from mixedgrad._shapes import as_vector, shape_of
from mixedgrad._vectorize import batching

_RESIZES = ("ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor")
register(
    *_RESIZES,
    forward=linear,
    batching=batching.per_image(0),
    axis=example_axis.per_image,
    slicing=slicing.FIRST,
)


def _resize_again(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    """Resizing is linear, so the transpose of its transpose is the resizing itself."""
    resize = getattr(tf.raw_ops, op.type.removesuffix("Grad"))
    options = {name: bool(op.get_attr(name)) for name in ("align_corners", "half_pixel_centers")}
    return [resize(images=cotangent, size=as_vector(shape_of(op.inputs[0])[1:3]), **options), None]


_AGAIN: dict[str, Any] = {
    "axis": example_axis.per_image_of(0, 1),
    "pullback": _resize_again,
    "saves": Saves.INPUTS,
    "forward": linear_in(0),
}
register(
    "ResizeBicubicGrad",
    "ResizeBilinearGrad",
    **_AGAIN,
    batching=batching.per_image(0, 1),
    slicing=slicing.Slicing([0, 1]),
)
register(
    "ResizeNearestNeighborGrad", **_AGAIN, batching=batching.per_image(0), slicing=slicing.FIRST
)


def _by_images_alone(op: Op, *tangents: tf.Tensor | None) -> Any:
    for index, tangent in enumerate(tangents):
        if index and tangent is not None:
            raise no_rule_error(op, index)
    return linear_in(0)(op, *tangents)


register("ScaleAndTranslate", forward=_by_images_alone, axis=example_axis.per_image)


@rule("ScaleAndTranslateGrad", saves=Saves.INPUTS, forward=linear_in(0))
def _scale_again(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    for index in (2, 3):
        if op.needs[index]:
            raise no_rule_error(op, index)
    resized = tf.raw_ops.ScaleAndTranslate(
        images=cotangent,
        size=as_vector(shape_of(op.inputs[0])[1:3]),
        scale=op.inputs[2],
        translation=op.inputs[3],
        **{name: op.get_attr(name) for name in ("antialias", "kernel_type")},
    )
    return [resized, None, None, None]


@rule(
    "ResizeArea",
    saves=Saves.SHAPES,
    forward=linear,
    batching=batching.per_image(0),
    axis=example_axis.per_image,
)
def _resize_area(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    """It works on rows and columns apart, so resizing an identity gives the matrix for each."""
    shape, size = shape_of(op.inputs[0]), op.inputs[1]
    rows, columns = (
        op.run([tf.eye(shape[1 + i])[:, :, None, None], tf.stack([size[i], 1])])[0][..., 0, 0]
        for i in range(2)
    )
    adjoint = tf.einsum("bhjc,wj->bhwc", tf.einsum("bijc,hi->bhjc", cotangent, rows), columns)
    return [cast(adjoint, wide_dtype(op.inputs[0].dtype)), None]
