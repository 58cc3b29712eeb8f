"""What keeps float32's accuracy in an attached half-precision model: all but the activations.

Start at `choosing.py`, which says what each kind of layer gets. It works on the layers and not on
a traced step, so a direct call, `generate` and `export` compute what was trained.
"""
