"""`grad`, `vjp`, `jvp`, `hessian` and the other transforms of a function, as in JAX.

Start at `transforms.py`.
"""
