"""A backward pass that keeps only a share of its activations, and none inside a checkpoint."""

import itertools
import math
from collections.abc import Callable, Container, Sequence

import tensorflow as tf

from mixedgrad._memory.recompute.backward import Stage, stages_of
from mixedgrad._memory.recompute.copies import recompute
from mixedgrad._memory.recompute.eligible import Eligible
from mixedgrad._memory.recompute.gates import delay_draws
from mixedgrad._memory.recompute.plans import RerunPlan
from mixedgrad._memory.recompute.price_search import PriceSearch
from mixedgrad._memory.recompute.problem import Problem, problem_of
from mixedgrad._notices import warn_once
from mixedgrad._record.record import Record
from mixedgrad._rules.walker import Adjoint, Visit
from mixedgrad._tf import graphs, rewiring

BackwardPass = Callable[[list[Visit] | None], list[Adjoint]]


def frugally(record: Record, share: float) -> Callable[[BackwardPass], list[Adjoint]]:
    """Reads what it needs of `record` now, and returns a way to run a backward pass of it."""
    if tf.executing_eagerly() and share < 1:
        warn_once(
            "activation_memory needs a graph: an eager tape keeps every activation. Run the step "
            "in tf.function or in fit without run_eagerly, or mark blocks with keras.remat."
        )
    if tf.executing_eagerly() or graphs.will_be_vectorized():
        return lambda pull_back: pull_back(None)
    graph, walker = graphs.current_graph(), record.walker
    start = record.start_in(graph)
    marked = [span for span in graphs.checkpoints(graph) if span.start >= start]
    if share == 1 and not marked:
        return lambda pull_back: pull_back(None)
    eligible = Eligible(record)

    def run(pull_back: BackwardPass) -> list[Adjoint]:
        visits: list[Visit] = []
        adjoints = pull_back(visits)
        if visits:
            stages = stages_of(graph, visits, adjoints)
            for layer in _innermost_first(marked):
                recompute(stages, _own_checkpoint(graph, layer, eligible), walker)
            if share < 1:
                forward = rewiring.operations(graph, start, visits[0].start)
                plan = _plan(problem_of(forward, stages, eligible, walker), share)
                again = set(itertools.compress(forward, plan.again))
                recompute(stages, lambda _: again, walker)
                if walker.options.is_for_cpu and graphs.under_xla():
                    delay_draws(forward)
        return adjoints

    return run


def _plan(problem: Problem, share: float) -> RerunPlan:
    search = PriceSearch(problem)
    plan = search.cheapest(share * search.usual.peak)
    if plan.peak > share * search.usual.peak:
        least = math.ceil(100 * plan.peak / search.usual.peak) / 100
        warn_once(
            f"activation_memory={share:g} can't be reached in this step. It keeps {least:.2f} of "
            "its activations, the least that it can. To use less memory, lower the batch size."
        )
    return plan


def _innermost_first(checkpoints: Sequence[range]) -> list[list[range]]:
    """Groups of checkpoints that don't overlap. They are given in the order in which they ended."""
    layers: list[list[range]] = []
    for checkpoint in checkpoints:
        inside = sum(layer[-1].start >= checkpoint.start for layer in layers)
        if inside == len(layers):
            layers.append([])
        layers[inside].append(checkpoint)
    return layers


def _own_checkpoint(
    graph: tf.Graph, checkpoints: Sequence[range], eligible: Eligible
) -> Callable[[Stage], Container[tf.Operation]]:
    made, around = graph.get_operations(), {}
    for checkpoint in checkpoints:
        ops = made[checkpoint.start : checkpoint.stop]
        around.update(dict.fromkeys(ops, frozenset(op for op in ops if op in eligible)))
    return lambda stage: around.get(stage.origin, ())
