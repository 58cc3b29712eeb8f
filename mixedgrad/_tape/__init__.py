"""`GradientTape`: listening to TensorFlow while it is open, and the backward walk.

Start at `gradient_tape.py`, and then read `walk.py`.
"""

from mixedgrad import _ops  # Fills the registry.
