"""Running an update only if the step is good, with no branch for a GPU to wait at."""

from collections.abc import Callable

import tensorflow as tf

from mixedgrad._tf import graphs, resources, rewiring
from mixedgrad._training.guard import journal


def run_if(applied: tf.Tensor, update: Callable[[], None]) -> None:
    """Under XLA the update always runs, and the kernel that writes a variable selects its value."""
    if not graphs.under_xla():
        tf.cond(applied, update, lambda: None)
        return
    writes, start = journal.Journal(), graphs.current_graph().num_operations()
    with journal.writing_to(writes):
        update()
    skipped, made = ~applied, rewiring.operations(graphs.current_graph(), start)
    writers = resources.writers_among(made)
    for backup in writes.backups.values():
        own = writers.get(backup.before.op.inputs[0].ref(), [])
        if own and all(op.type in ("ResourceScatterAdd", "ResourceScatterSub") for op in own):
            for op in own:  # A select would copy a whole table, for the sake of a few rows.
                rewiring.redirect(op, 2, _nothing_if(skipped, op))
        else:
            backup.restore(skipped)


def _nothing_if(skipped: tf.Tensor, scatter: tf.Operation) -> tf.Tensor:
    """The zero whose sign leaves a weight of -0 as it is."""
    rows = scatter.inputs[2]
    zero = -0.0 if scatter.type == "ResourceScatterAdd" else 0.0
    return tf.where(skipped, tf.cast(zero, rows.dtype), rows)
