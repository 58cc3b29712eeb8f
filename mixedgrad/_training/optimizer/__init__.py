"""`LossScaleOptimizer`: the loss scale, master weights, the update and its saved state.

Start at `loss_scale.py`, and then read `update.py`.
"""

# Pickles from earlier releases look for the class here.
from mixedgrad._training.optimizer.loss_scale import LossScaleOptimizer

__all__ = ["LossScaleOptimizer"]
