"""Vectorizing: running one row's ops on many rows at once, in chunks that fit in memory.

Start at `row_runner.py`. Each op's own rule for this is in `batching.py`.
"""
