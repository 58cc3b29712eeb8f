"""Whether a model is safe in half precision: the measurements, their report and its plot."""
