"""Tiling: running the ops around a large tensor slice by slice, so that it never exists whole.

Start at `grouping.py`, which finds the loops. `layout.py` puts them in a step, and
`masking.py` leaves out of them what a mask hides.
"""
