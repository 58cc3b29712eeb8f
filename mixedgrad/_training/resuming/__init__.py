"""Stopping a run and going on with it: `save_state`, `load_state` and `BackupAndRestore`.

Start at `state.py`. `inventory.py` says what a run's state is, and `archive.py` holds it in a file.
`backups.py` adds the place in the data and the callbacks' state.
"""
