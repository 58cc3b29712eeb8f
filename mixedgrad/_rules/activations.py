"""Activations whose usual rule works from the output.

A half output rounds to 1 long before the slope is negligible (`1 - y**2` is 0 for a float16
`tanh(5)`), so in half precision these work from the input.
"""

from typing import Any

import tensorflow as tf

from mixedgrad._rules.arithmetic import unbroadcast
from mixedgrad._rules.op import Op
from mixedgrad._rules.table import HALF_RULES, rule, stock, stock_in_float32
from mixedgrad._rules.walker import Adjoint

rule("Relu", "Exp", "Sigmoid", "Tanh", "Softmax", inputs=(), outputs=True)(stock_in_float32)
rule("Erf", "Log", "Square", "Softplus", "LeakyRelu", "Maximum", "Minimum")(stock_in_float32)


def sigmoid_slope(x: tf.Tensor) -> tf.Tensor:
    """Accurate in both tails. `minimum` keeps every derivative right at 0, as `abs` would not."""
    tail = tf.exp(tf.minimum(x, -x))
    return tail / tf.square(1 + tail)


def tanh_slope(x: tf.Tensor) -> tf.Tensor:
    return 4 * sigmoid_slope(2 * x)


@rule("Sigmoid", "Tanh", table=HALF_RULES)
def _saturating(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    slope = sigmoid_slope if op.type == "Sigmoid" else tanh_slope
    return [cotangent * slope(op.widened([cotangent]).inputs[0])]


@rule("Elu", "Selu", "Exp", table=HALF_RULES)
def _with_output_recomputed(op: Op, cotangent: tf.Tensor) -> Any:
    forward = {"Elu": tf.nn.elu, "Selu": tf.nn.selu, "Exp": tf.exp}[op.type]
    wide = op.widened([cotangent])
    wide.outputs = [forward(wide.inputs[0])]
    return stock(wide, cotangent)


@rule("Softmax", table=HALF_RULES, inputs=(), outputs=True)
def _softmax(op: Op, cotangent: tf.Tensor) -> Any:
    # Making the rounded probabilities sum to 1 again recovers the largest from the small ones,
    # and spares keeping the logits.
    wide = op.widened([cotangent])
    rounded = wide.outputs[0]
    wide.outputs = [rounded / tf.reduce_sum(rounded, -1, keepdims=True)]
    return stock(wide, cotangent)


@rule("Tanh64")
def _tanh_in_float64(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    return [cotangent * tanh_slope(op.inputs[0])]


@rule("Silu")
def _silu(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    x, beta = op.widened([cotangent]).inputs
    logits = beta * x
    gate = tf.sigmoid(logits)
    slope = sigmoid_slope(logits) if x.dtype == tf.float64 else gate * (1 - gate)
    by_x = unbroadcast(cotangent * (gate + logits * slope), x, beta) if op.needs[0] else None
    by_beta = unbroadcast(cotangent * tf.square(x) * slope, beta, x) if op.needs[1] else None
    return [by_x, by_beta]
