"""Compiling small pieces of a step that XLA doesn't compile as a whole.

Start at `permission.py`, which says where. `calling.py` compiles the update, and `marking.py` the
ops between a backward pass's products.
"""
