"""The backward walk: prune the record, then run each remaining op's rule once, last op first.

A record lists ops in the order in which they ran, so going backwards visits every consumer of a
tensor before its producer.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._core import graph_nodes, hooks, recorder
from mixedgrad._core.adjoints import Adjoints
from mixedgrad._core.numerics import Checker
from mixedgrad._core.record import Record, carries_adjoint, differentiable_keys
from mixedgrad._rules import fusion, lists, rule_for
from mixedgrad._rules.node import Node
from mixedgrad._rules.op import Op
from mixedgrad._rules.scaled import SCALED_RULES, Scaled, unscaled
from mixedgrad._rules.table import LOCALLY_CONSTANT, blocks_gradient
from mixedgrad._rules.walker import Adjoint, NoForwardModeError, Options, Pullback
from mixedgrad._rules.zeros import dense_or_zeros
from mixedgrad._sources import Leaf
from mixedgrad._tf import graphs
from mixedgrad._tf.runtime import key_of


class Step(NamedTuple):
    """A node between a source and a target, and which of its inputs depend on a source."""

    node: Node
    needs: Sequence[bool]


def _ends_path(node: Node, complete: bool) -> bool:
    """With `complete`, an op that merely lacks a derivative stays on the path, to be refused."""
    return node.type in LOCALLY_CONSTANT if complete else blocks_gradient(node.type)


def prune(
    nodes: Iterable[Node], targets: Iterable[int], sources: Iterable[int], complete: bool = False
) -> list[Step]:
    """The steps from `sources` to `targets`, in the order in which they ran."""
    sources = set(sources)
    live, candidates = set(sources), []
    for node in nodes:
        if live.isdisjoint(node.input_keys) or _ends_path(node, complete):
            # A composite call is recorded after the ops inside it, and overrules them.
            live.difference_update(key for key in node.output_keys if key not in sources)
        else:
            candidates.append(Step(node, [key in live for key in node.input_keys]))
            live.update(differentiable_keys(node))
    wanted, steps = live.intersection(targets), []
    for step in reversed(candidates):
        node = step.node
        if not wanted.isdisjoint(node.output_keys):
            steps.append(step)
            wanted.difference_update(node.output_keys)
            wanted.update(
                key for key, need in zip(node.input_keys, step.needs, strict=True) if need
            )
    return steps[::-1]


@dataclasses.dataclass(frozen=True)
class Walk:
    """Runs steps backwards. Rules that have a body to differentiate get it as their `walker`."""

    options: Options = dataclasses.field(default_factory=Options)
    checker: Checker | None = None

    def run(
        self,
        steps: list[Step],
        seeds: Iterable[tuple[int, Adjoint]],
        sources: Sequence[int],
        declined: set[tuple[int, int]] | None = None,
    ) -> list[Adjoint]:
        """The wide adjoint of each source. Empties `steps`, which frees tensors as it goes.

        `declined` collects the (output, input) keys for which a rule returned `None`.
        """
        walk = self if _lists_stay_inside(steps) else self.with_options(wide_lists=False)
        adjoints, found = Adjoints(), dict.fromkeys(sources)
        # `check_numerics` names the op that failed, so it needs them one by one.
        if self.options.kernels != "float32" and not self.checker and not tf.executing_eagerly():
            steps[:] = itertools.starmap(Step, fusion.fused(steps, found, self.options))
        for key, cotangent in seeds:
            if cotangent is not None:
                adjoints.add(key, cotangent)
        while steps:
            step = steps.pop()
            cotangents = [adjoints.pop(key) for key in step.node.output_keys]
            if all(cotangent is None for cotangent in cotangents):
                continue
            for key, cotangent in zip(step.node.output_keys, cotangents, strict=True):
                if key in found and cotangent is not None:
                    found[key] = cotangent
            results = walk._apply(step, cotangents)
            for key, need, result in zip(step.node.input_keys, step.needs, results, strict=False):
                if need and result is not None:
                    adjoints.add(key, result)
                elif need and declined is not None:
                    declined.add((step.node.output_keys[0], key))
        for key in found:
            if found[key] is None:
                found[key] = adjoints.pop(key)
        return [unscaled(found[key]) for key in sources]

    def _apply(self, step: Step, cotangents: Sequence[Adjoint]) -> Sequence[Adjoint]:
        node = step.node
        if self.options.complete and blocks_gradient(node.type):
            raise NoForwardModeError(f"TensorFlow defines no gradient for {node.type}")
        op = Op(node, step.needs, self)
        results: Sequence[Adjoint] | None = None
        if isinstance(cotangents[0], Scaled) and node.type in SCALED_RULES:
            results = SCALED_RULES[node.type](op, cotangents[0])
        if results is None:
            results = self._by_usual_rule(op, list(map(unscaled, cotangents)))
        if not tf.executing_eagerly():
            _restore_static_shapes(results, node.inputs)
        if self.checker is not None:
            made = itertools.compress(results, step.needs)
            self.checker.backward(node, list(map(unscaled, cotangents)), list(map(unscaled, made)))
        return results

    def _by_usual_rule(self, op: Op, cotangents: Sequence[Adjoint]) -> Sequence[Adjoint]:
        node, rule = op.node, rule_for(op.node)
        if not rule.raw:
            cotangents = [
                None
                if cotangent is None and rule.optional and index
                else dense_or_zeros(cotangent, node.outputs[index], self.options)
                for index, cotangent in enumerate(cotangents)
            ]
        results = rule.function(op, *cotangents)
        return results if isinstance(results, list | tuple) else [results]

    def plain(self) -> "Walk":
        return Walk()

    def with_options(self, **changes: Any) -> "Walk":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def pull_through(
        self, graph: Any, targets: Sequence[Any], sources: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Adjoint]:
        seeds = [
            (key_of(y), dy) for y, dy in zip(targets, cotangents, strict=True) if dy is not None
        ]
        keys = [key_of(source) for source in sources if carries_adjoint(source)]
        steps = prune(graph_nodes.nodes_of(graph), dict(seeds), keys, self.options.complete)
        found = dict(zip(keys, self.run(steps, seeds, keys), strict=True))
        return [found.get(key_of(source)) for source in sources]

    def dependencies(self, graph: Any) -> list[set[int]]:
        reads = {key_of(x): {i} for i, x in enumerate(graph.inputs) if carries_adjoint(x)}
        for node in graph_nodes.nodes_of(graph):
            inputs = set().union(*(reads.get(key, ()) for key in node.input_keys))
            if inputs and not _ends_path(node, self.options.complete):
                reads.update(dict.fromkeys(differentiable_keys(node), inputs))
        return [reads.get(key_of(output), set()) for output in graph.outputs]

    def vjp(
        self, function: Callable[[], Sequence[Any]], sources: Sequence[Any]
    ) -> tuple[Sequence[Any], Pullback]:
        record = Record(self, persistent=False)
        leaves = [Leaf.of(x) if isinstance(x, tf.Tensor | tf.Variable) else None for x in sources]
        watched = [leaf.tensor for leaf in leaves if leaf and leaf.differentiable]
        with hooks.recording(record):
            for tensor in watched:
                record.watch(tensor)
            outputs = [tf.convert_to_tensor(output) for output in function()]

        def pullback(cotangents: Sequence[Adjoint]) -> list[Adjoint]:
            snapshot = record.snapshot()
            seeds = list(zip(map(snapshot.key, outputs), cotangents, strict=True))
            keys = list(map(snapshot.key, watched))
            steps = prune(snapshot.nodes, dict(seeds), keys, self.options.complete)
            adjoints = iter(self.run(steps, seeds, keys))
            return [next(adjoints) if leaf and leaf.differentiable else None for leaf in leaves]

        return outputs, pullback

    def is_recorded(self) -> bool:
        return recorder.anyone_is_recording()


def _restore_static_shapes(results: Sequence[Adjoint], inputs: Sequence[Any]) -> None:
    for adjoint, value in zip(results, inputs, strict=False):
        result = adjoint.values if isinstance(adjoint, Scaled) else adjoint
        if (
            isinstance(result, tf.Tensor)
            and value.dtype not in (tf.resource, tf.variant)
            and tf.is_symbolic_tensor(result)
            and result.shape.is_compatible_with(value.shape)
        ):
            result.set_shape(value.shape)


def _lists_stay_inside(steps: Sequence[Step]) -> bool:
    """Whether no list of half tensors crosses a function's boundary, where its dtype is fixed."""
    return not any(
        lists.is_half_list(value)
        for node, _ in steps
        if node.type in graphs.CALLS or node.type in ("Call", "CustomGradient")
        for value in (*node.inputs, *node.outputs)
    )
