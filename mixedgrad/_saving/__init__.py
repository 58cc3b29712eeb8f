"""What Keras's files hold beside their own contents, so that a saved model is the trained model.

Start at `file_hooks.py`, which wraps the functions that every file passes through. `recipe.py` is
what a config leaves out, and `weights_entry.py` is what a weights file leaves out or merges.
"""
