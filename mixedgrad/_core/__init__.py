"""The record, its recorders, the backward walk, and what can be learned from them."""

from mixedgrad import _ops  # noqa: F401 (fills the registry)
