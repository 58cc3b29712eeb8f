"""Colour spaces and adjustments, written as their kernels compute them."""

from collections.abc import Callable

import tensorflow as tf

from mixedgrad._rules import Op, Saves, example_axis, register
from mixedgrad._rules.equivalents import equivalent
from mixedgrad._rules.slopes import where


def _hue(rgb: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The hue in turns, the largest channel, and its distance from the smallest."""
    red, green, blue = tf.split(rgb, 3, -1)
    top = tf.reduce_max(rgb, -1, keepdims=True)
    spread = top - tf.reduce_min(rgb, -1, keepdims=True)
    by_others = tf.where(
        tf.equal(green, top), (blue - red) / spread + 2, (red - green) / spread + 4
    )
    sixths = tf.where(tf.equal(red, top), (green - blue) / spread, by_others)
    return where(spread > 0)(sixths / 6) % 1, top, spread


def _pure_color(hue: tf.Tensor) -> tf.Tensor:
    sixths = 6 * hue
    channels = [tf.abs(sixths - 3) - 1, 2 - tf.abs(sixths - 2), 2 - tf.abs(sixths - 4)]
    return tf.clip_by_value(tf.concat(channels, -1), 0, 1)


def _to_hsv(op: Op, rgb: tf.Tensor) -> tf.Tensor:
    hue, top, spread = _hue(rgb)
    return tf.concat([hue, where(top > 0)(spread / top), top], -1)


def _to_rgb(op: Op, hsv: tf.Tensor) -> tf.Tensor:
    hue, saturation, value = tf.split(hsv, 3, -1)
    return (1 - saturation + saturation * _pure_color(hue)) * value


def _turned(op: Op, rgb: tf.Tensor, delta: tf.Tensor) -> tf.Tensor:
    hue, top, spread = _hue(rgb)
    return top - spread + spread * _pure_color((hue + delta) % 1)


def _saturated(op: Op, rgb: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """Each channel's distance from the largest is scaled, until the smallest reaches 0."""
    _, top, spread = _hue(rgb)
    factor = tf.where(spread * scale > top, top / spread, tf.maximum(scale, 0))
    return top - (top - rgb) * where(top > 0)(factor)


def _contrasted(op: Op, images: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    mean = tf.reduce_mean(images, [-3, -2], keepdims=True)
    return (images - mean) * factor + mean


_PER_PIXEL: dict[str, Callable[..., tf.Tensor]] = {
    "AdjustHue": _turned,
    "AdjustSaturation": _saturated,
    "HSVToRGB": _to_rgb,
    "RGBToHSV": _to_hsv,
}
for _name, _composition in _PER_PIXEL.items():
    register(
        _name, **equivalent(_composition), saves=Saves.INPUTS, axis=example_axis.along_last_axis
    )
register(
    "AdjustContrastv2",
    **equivalent(_contrasted),
    saves=Saves.INPUTS,
    axis=example_axis.along_last_axes(3),
)
