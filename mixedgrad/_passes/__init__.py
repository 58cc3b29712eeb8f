"""Passes over a traced step: its forward and backward ops, its update and its metrics together.

Start at `form.py`, which is all that a pass sees. `program.py` reads a graph into that form and
makes a pass's changes, and `pipeline.py` decides when a pass runs.
"""
