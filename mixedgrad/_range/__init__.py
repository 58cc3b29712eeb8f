"""Keeping the forward pass in float16's range: finding where it leaves it, and the repair."""
