"""Rules that TensorFlow lacks or gets wrong when its own backward pass is differentiated."""

from typing import Any

import tensorflow as tf

from mixedgrad._rules.op import Adjoint, NotLinearError, Op
from mixedgrad._rules.table import rule, stock_in_float32
from mixedgrad._shapes import as_vector, shape_of


@rule("ResizeBicubicGrad", "ResizeBilinearGrad", "ResizeNearestNeighborGrad", inputs=())
def _resize_again(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    """Resizing is linear, so the transpose of its transpose is the resizing itself."""
    resize = getattr(tf.raw_ops, op.type.removesuffix("Grad"))
    options = {name: bool(op.get_attr(name)) for name in ("align_corners", "half_pixel_centers")}
    return [resize(images=cotangent, size=as_vector(shape_of(op.inputs[0])[1:3]), **options), None]


@rule("CumulativeLogsumexp", outputs=True)
def _cumulative_logsumexp(op: Op, cotangent: tf.Tensor) -> Any:
    # TensorFlow's rule takes logarithms of the cotangent's positive and negative parts. The result
    # is linear, but its derivative at a zero cotangent comes out as zero.
    if op.walker.options.linear_only:
        raise NotLinearError("the rule of CumulativeLogsumexp can't be transposed")
    return stock_in_float32(op, cotangent)
