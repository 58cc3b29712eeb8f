"""`derivatives` and `partials`: each example's derivatives by its own input.

Start at `example_call.py`, which records the call and hands it to Taylor mode.
"""
