"""The record, its recorders, the backward walk, and what can be learned from them."""
