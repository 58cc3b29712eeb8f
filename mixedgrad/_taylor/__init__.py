"""Taylor mode: derivatives of any order, from a power series that passes forward through the ops.

Start at `series.py`, and then read `propagation.py`.
"""
