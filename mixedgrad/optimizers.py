"""Second-order optimizers, for `compile` on an attached model and for custom loops."""

from mixedgrad._training.second_order.lbfgs import LBFGS
from mixedgrad._training.second_order.levenberg_marquardt import LevenbergMarquardt

__all__ = ["LBFGS", "LevenbergMarquardt"]
