"""Keras layers that penalize or return the derivatives of the layer that they wrap."""

from mixedgrad.layers._derivative import Derivative
from mixedgrad.layers._penalties import GradientPenalty, JacobianPenalty, SpectralPenalty
from mixedgrad.layers._unwrapping import without_penalties

__all__ = [
    "Derivative",
    "GradientPenalty",
    "JacobianPenalty",
    "SpectralPenalty",
    "without_penalties",
]
