"""Using less memory: `memory_budget` and `activation_memory`.

Start at `planner.py`, which chooses what a step keeps, what `recompute/` runs again, and what
`tiling/` runs slice by slice. `checkpoints/` serves `keras.remat` and `tf.recompute_grad`.
"""
