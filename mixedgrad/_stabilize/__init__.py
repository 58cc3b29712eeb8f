"""`stabilize`: finding where the forward pass leaves float16's range, and repairing the model.

Start at `stabilize.py`, and then read `search.py`.
"""
