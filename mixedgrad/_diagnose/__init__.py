"""`diagnose`: whether a model is safe in half precision, with a report and a plot.

Start at `diagnose.py`.
"""
