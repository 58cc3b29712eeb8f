"""Fused rules: one backward rule for all the ops of an activation or a normalization.

Start at `fusing.py`.
"""
