"""Training: the loss-scaling optimizer, the guard against bad batches, `attach`, and resuming.

Start at `hooks/step.py`, which puts them together around a model's `train_step`.
"""
