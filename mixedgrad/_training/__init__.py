"""The loss-scaling optimizer, the guarded step, and their way into `fit`."""
