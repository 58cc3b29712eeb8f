"""The guard against bad batches: judging a step, taking it back, and telling the user.

Start at `guard.py`. `journal.py` notes what a step writes, and `rollback.py` restores it.
"""
