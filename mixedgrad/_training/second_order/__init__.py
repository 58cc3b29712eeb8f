"""Optimizers that try several points in each step: Levenberg-Marquardt and L-BFGS.

Start at `searching.py`, which is what a step of either does, and `trial_points.py`. `fit_step.py`
is their step in `fit`. Levenberg-Marquardt gets its matrix from `_jacobians/by_example.py`.
"""
