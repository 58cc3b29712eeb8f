"""The update and the logged loss of one batch, from its parts on several replicas or steps.

Start at `joined_step.py`. `loss_terms.py` finds what each loss is a mean of, `shares.py` weighs the
parts' gradients by that, and `loss_logs.py` their losses.
"""
