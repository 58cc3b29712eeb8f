"""Recomputation: the pass that computes activations again, instead of keeping them.

Start at `recomputation.py`.
"""
