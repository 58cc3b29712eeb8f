"""Gradients of singular values, eigenvalues and their vectors, also where values repeat.

Start at `spectra.py`.
"""
