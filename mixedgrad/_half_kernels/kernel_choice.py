"""Choosing, for one op, between the accelerator's path and float32."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._rules import Node, Options
from mixedgrad._tf import graphs, runtime, xla

KERNELS = ("auto", "half", "float32", "emulated")


def _is_cpu(device: str) -> bool:
    return tf.DeviceSpec.from_string(device).device_type == "CPU"


def kernels_for(node: Node, options: Options) -> str:
    """One of "half", "emulated" and "float32".

    A tape on a machine with no accelerator has turned "auto" into "float32" already. So a graph
    op that nobody placed will run on the accelerator.
    """
    # A stock tape that records us would differentiate the scaled values in float16, and overflow.
    if options.kernels == "float32" or runtime.stock_tape_is_recording():
        return "float32"
    if options.kernels != "auto":
        return options.kernels
    # The backward pass is placed by the scope that it is called in, which may be another.
    devices = (node.outputs[0].device, graphs.requested_device())
    return "float32" if any(map(_is_cpu, devices)) else "half"


def emulated(kernel: Callable[..., tf.Tensor], operands: Sequence[tf.Tensor]) -> tf.Tensor:
    """What a GPU's half kernel gives: exact products, float32 sums, and one rounding."""
    wide = kernel(*(widen(xla.stored(operand)) for operand in operands))
    return xla.stored(tf.cast(wide, operands[0].dtype))
