"""Jacobians: reverse and forward mode, the choice between them, and reusing eager traces.

Start at `jacobian.py`.
"""
