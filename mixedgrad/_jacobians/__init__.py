"""Jacobians: choosing a mode, vectorizing rows in chunks, and reusing eager traces."""
