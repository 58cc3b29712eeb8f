"""`attach` and `install`: the way into Keras's `compile`, `fit` and `train_step`.

Start at `attach.py`. `model_hooks.py` lists the methods that are wrapped.
"""
