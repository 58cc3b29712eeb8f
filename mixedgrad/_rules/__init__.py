"""The registry of ops, and the parts that every feature's rules are made of.

Start at `Entry` in `registry.py`, and then read `op.py`, which is what a rule is given.
"""
