"""Keras layers that penalize or return the derivatives of the layer that they wrap."""

from ._derivative import Derivative, Partials
from ._penalties import GradientPenalty, JacobianPenalty, SpectralPenalty
from ._unwrapping import without_penalties

__all__ = [
    "Derivative",
    "GradientPenalty",
    "JacobianPenalty",
    "Partials",
    "SpectralPenalty",
    "without_penalties",
]
