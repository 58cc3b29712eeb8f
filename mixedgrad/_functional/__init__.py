"""Function in, function out: the JAX-style interface."""
