"""Checkpoints by hand: `tf.recompute_grad`, `keras.remat` and `RematScope`.

Start at `takeover.py`.
"""
