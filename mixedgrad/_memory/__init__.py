"""Using less memory: `activation_memory` in `recompute/`, and `keras.remat` in `checkpoints/`.

Start at `recompute/recomputation.py`.
"""
