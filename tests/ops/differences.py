"""Checking derivatives against finite differences of the forward pass alone."""

import numpy as np
import tensorflow as tf

import mixedgrad as mg
from tests.support import array

# For first and for second order: the step, and the relative tolerance.
SETTINGS = {tf.float64: ((1e-6, 1e-5), (1e-4, 1e-3)), tf.float32: ((2e-3, 1e-2), (1e-2, 5e-2))}


def flat_result(function, inputs):
    """Every floating result as one float64 vector, a complex one as its two parts."""
    parts = []
    for y in map(tf.convert_to_tensor, tf.nest.flatten(function(*inputs))):
        if y.dtype.is_floating or y.dtype.is_complex:
            parts += [tf.math.real(y), tf.math.imag(y)] if y.dtype.is_complex else [y]
    return tf.concat([tf.reshape(tf.cast(y, tf.float64), [-1]) for y in parts], 0)


def misses(function, inputs, tape=mg.GradientTape, orders=(1, 2)):
    """Which of "first order", "second order" and "forward" disagree with differences, and how."""
    random = np.random.default_rng(0)
    u, v = ([tf.cast(random.uniform(-1, 1, x.shape), x.dtype) for x in inputs] for _ in range(2))
    start = flat_result(function, inputs)
    weights = random.uniform(0.5, 1.5, start.shape) * random.choice([-1, 1], start.shape)

    def energy(xs):  # Curved, so that a linear op has a second order.
        y = flat_result(function, xs)
        return tf.reduce_sum(weights * (y + tf.square(y - start) / 2))

    def moved(a, b):
        return float(energy([x + a * p + b * q for x, p, q in zip(inputs, u, v, strict=True)]))

    def along(gradients, directions):
        pairs = zip(gradients, directions, strict=True)
        return tf.add_n(
            [tf.reduce_sum(tf.cast(tf.convert_to_tensor(g) * d, "float64")) for g, d in pairs]
        )

    def slope():
        with tape() as inner:
            inner.watch(inputs)
            target = energy(inputs)
        return along(inner.gradient(target, inputs, unconnected_gradients="zero"), u)

    def curvature():
        with tape() as outer:
            outer.watch(inputs)
            first = slope()
        return along(outer.gradient(first, inputs, unconnected_gradients="zero"), v)

    narrow = any(x.dtype == tf.float32 for x in inputs)
    (h, tight), (k, loose) = SETTINGS[tf.float32 if narrow else tf.float64]
    first = (moved(h, 0) - moved(-h, 0)) / (2 * h)
    checks = {"first order": (slope, first, tight)}
    if 2 in orders:
        second = (moved(k, k) - moved(k, -k) - moved(-k, k) + moved(-k, -k)) / (4 * k * k)
        checks["second order"] = curvature, second, loose
        if tape is mg.GradientTape:
            tangent = lambda: mg.jvp(lambda *xs: energy(xs), inputs, u)[1]
            checks["forward"] = tangent, first, tight
    found = {}
    for name, (compute, expected, tolerance) in checks.items():
        try:
            actual = float(array(compute()))
        except (LookupError, NotImplementedError):
            found[name] = "raises"
            continue
        if not abs(actual - expected) <= tolerance * max(abs(expected), 0.1):
            found[name] = f"{actual:.6g}, not {expected:.6g}"
    return found
