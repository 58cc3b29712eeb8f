"""Rules that matter when the backward pass is itself differentiated."""

from typing import Any

import tensorflow as tf

from mixedgrad._rules.op import Op
from mixedgrad._rules.table import rule, stock, stock_in_float32
from mixedgrad._rules.walker import Adjoint, NoForwardModeError
from mixedgrad._shapes import as_vector, shape_of


@rule("ResizeBicubicGrad", "ResizeBilinearGrad", "ResizeNearestNeighborGrad", inputs=())
def _resize_again(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    """Resizing is linear, so the transpose of its transpose is the resizing itself."""
    resize = getattr(tf.raw_ops, op.type.removesuffix("Grad"))
    options = {name: bool(op.get_attr(name)) for name in ("align_corners", "half_pixel_centers")}
    return [resize(images=cotangent, size=as_vector(shape_of(op.inputs[0])[1:3]), **options), None]


@rule("TanhGrad")
def _tanh_again(op: Op, cotangent: tf.Tensor) -> Any:
    if cotangent.dtype.is_complex:
        return stock(op, cotangent)
    y, first = op.widened([cotangent]).inputs
    # Grouped so that the passes of a Hessian or a Laplacian share the curvature.
    by_y = cotangent * (-2 * y * first) if op.needs[0] else None
    return [by_y, tf.raw_ops.TanhGrad(y=y, dy=cotangent) if op.needs[1] else None]


@rule("CumulativeLogsumexp", outputs=True)
def _cumulative_logsumexp(op: Op, cotangent: tf.Tensor) -> Any:
    # TensorFlow's rule takes logarithms of the cotangent's positive and negative parts. The result
    # is linear, but its derivative at a zero cotangent comes out as zero.
    if op.walker.options.linear_only:
        raise NoForwardModeError("the rule of CumulativeLogsumexp can't be transposed")
    return stock_in_float32(op, cotangent)
