"""`memory_report`: where a training step's memory goes, before anything runs.

Start at `memory_report.py`. The estimate is the planner's, from `_memory/peaks.py`.
"""
