"""Which passes a tape asks for, to save memory."""

import functools

import tensorflow as tf

from mixedgrad._memory.recompute.recomputation import recompute
from mixedgrad._notices import warn_once
from mixedgrad._passes.pipeline import Pass
from mixedgrad._record.record import Record
from mixedgrad._tf import graphs


def passes_for(record: Record, share: float) -> list[Pass]:
    if tf.executing_eagerly() and share < 1:
        warn_once(
            "activation_memory needs a graph: an eager tape keeps every activation. Run the step "
            "in tf.function or in fit without run_eagerly, or mark blocks with keras.remat."
        )
    if tf.executing_eagerly() or graphs.will_be_vectorized():
        return []
    return [functools.partial(recompute, share)] if share < 1 or record.checkpoints() else []
