"""Stopping a run and going on with it: `save_state`, `load_state`, and Keras's own routes.

Start at `state.py`. `inventory.py` says what a run's state is, and `archive.py` holds it in a file.
`keras_routes.py` completes what Keras saves, and `gaps.py` tells of what a resumed run lacks.
"""
