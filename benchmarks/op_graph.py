"""What a graph without XLA would cost on a GPU: its launches, bytes and copies to the host.

TensorFlow optimizes the graph and groups its marked ops here, on the CPU, and dumps the result.
That needs `ENVIRONMENT` to be set before it is imported.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import pathlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels

from benchmarks import accelerator
from mixedgrad._tf import devices, graphs, xla

ENVIRONMENT = {"TF_XLA_FLAGS": "--tf_xla_clustering_debug", "TF_ENABLE_ONEDNN_OPTS": "0"}
# These return a view of a buffer or a constant, hand a buffer on, or read only a shape.
_FREE_OPS = frozenset(
    """_Arg _Retval AssignVariableOp Bitcast Const EnsureShape ExpandDims Identity IdentityN
    IteratorGetNext Merge NoOp Placeholder Rank ReadVariableOp Reshape Shape ShapeN Size Squeeze
    StopGradient Switch""".split()  # noqa: SIM905
)
# A good step takes the first arm of every branch but the one that undoes it.
_NOT_TAKEN = re.compile(r"/else/|\bundo/then/|^spare/")


@dataclasses.dataclass(frozen=True)
class Cost:
    """`launches` counts each op that computes, and each kernel of a compiled piece."""

    launches: int
    bytes: int
    host_copies: int
    listing: str


class Copy(NamedTuple):
    tensor: tf.Tensor
    reader: str


def _as_run(step: Callable[..., Any], specs: Sequence[Any]) -> tf.Graph:
    """TensorFlow prepares the step and starts it, but there is no batch for it to run on."""
    batches = iter(tf.data.Dataset.from_generator(lambda: [], output_signature=tuple(specs)))

    def marked_step() -> Any:
        with tf.name_scope("spare"):  # Nothing is dumped unless some op is marked.
            spare = tf.random.uniform([]) * 2
        xla.mark_for_compiling(spare.op)
        return spare, step(*next(batches))

    function = tf.function(marked_step, autograph=False).get_concrete_function()
    # These would choose a CPU's kernels.
    tf.config.optimizer.set_experimental_options({"remapping": False, "layout_optimizer": False})
    with tempfile.TemporaryDirectory() as folder:
        with (
            mock.patch.dict(os.environ, TF_DUMP_GRAPH_PREFIX=folder),
            contextlib.suppress(tf.errors.OutOfRangeError),
        ):
            function()
        dumps = pathlib.Path(folder).glob("mark_for_compilation*.pbtxt")
        texts = [each.read_text() for each in dumps if "annotated" not in each.name]
    (text,) = (each for each in texts if 'op: "IteratorGetNext"' in each)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(text_format.Parse(text, tf.compat.v1.GraphDef()), name="")
    return graph


def _cluster(op: tf.Operation) -> str | None:
    attrs = op.node_def.attr
    return attrs["_XlaCluster"].s.decode() if "_XlaCluster" in attrs else None


def _stablehlo_of_cluster(ops: list[tf.Operation]) -> str:
    inputs = {x.ref(): x for op in ops for x in op.inputs if x.op not in ops}
    known = {
        key: value for key, x in inputs.items() if (value := tf.get_static_value(x)) is not None
    }
    varying = [key for key in inputs if key not in known]

    def piece(*given: tf.Tensor) -> list[tf.Tensor]:
        values = known | dict(zip(varying, given, strict=True))
        for op in ops:
            made = graphs.copy_op(op, [values[x.ref()] for x in op.inputs])
            values |= {y.ref(): new for y, new in zip(op.outputs, made, strict=True)}
        results = (y for op in ops for y in op.outputs if set(y.consumers()) - set(ops))
        return [values[y.ref()] for y in results]

    specs = [tf.TensorSpec.from_tensor(inputs[key]) for key in varying]
    return accelerator.stablehlo_of(piece, specs)


@functools.cache
def _gpu_kernels(op_type: str) -> list[Any]:
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return sorted(
        (each for each in found if each.device_type in ("GPU", "DEFAULT")),
        key=lambda each: each.device_type != "GPU",
    )


def _on_host(op: tf.Operation, tensors: Sequence[tf.Tensor], arguments: Any) -> Iterator[bool]:
    """For each input or output, whether TensorFlow keeps it in the host's memory on a GPU."""
    if op.type in graphs.CALLS:
        yield from (each.dtype == tf.int32 for each in tensors)
        return
    if op.type in graphs.BRANCHES:
        yield from (arguments == op.op_def.input_arg and not i for i in range(len(tensors)))
        return
    attrs = op.node_def.attr
    fitting = (
        kernel
        for kernel in _gpu_kernels(op.type)
        if all(attrs[each.name].type in each.allowed_values.list.type for each in kernel.constraint)
    )
    kernel = None if op.type == "IteratorGetNext" else next(fitting, None)
    for argument in arguments:
        count = attrs[argument.number_attr].i if argument.number_attr else 1
        count = len(tensors) if argument.type_list_attr else count
        yield from [kernel is None or argument.name in kernel.host_memory_arg] * count


def host_copies(ops: Sequence[tf.Operation]) -> list[Copy]:
    on_device, copied = set(), {}
    for op in ops:
        outputs = zip(op.outputs, _on_host(op, op.outputs, op.op_def.output_arg), strict=True)
        on_device |= {y.name for y, on_host in outputs if not on_host and op.type != "Const"}
    for op in ops:
        for x, on_host in zip(op.inputs, _on_host(op, op.inputs, op.op_def.input_arg), strict=True):
            if on_host and x.name in on_device and x.dtype != tf.resource:
                copied[x.name] = Copy(x, op.type)
    return list(copied.values())


def _bytes(op: tf.Operation) -> int:
    tensors = [each for each in (*op.inputs, *op.outputs) if each.dtype != tf.resource]
    if op.type in ("AssignAddVariableOp", "AssignSubVariableOp"):
        tensors *= 3  # The variable is read and written.
    return sum(each.shape.num_elements() * each.dtype.size for each in tensors)


def _stablehlo_of_call(function: Any, device: str) -> str:
    specs = tf.nest.flatten(function.structured_input_signature)
    text = context.context().get_compiler_ir(
        device, None, function.name, specs, function.captured_inputs, "stablehlo"
    )
    return accelerator.for_jax(text.decode())


@contextlib.contextmanager
def _as_on_a_gpu() -> Iterator[mock.Mock]:
    """Yields a spy on the functions that are compiled."""
    with (
        mock.patch.object(devices, "gpu_type", return_value="CPU"),
        mock.patch.object(xla, "problem_in_lowering", wraps=xla.problem_in_lowering) as spy,
    ):
        yield spy


def cost(step: Callable[..., Any], specs: Sequence[Any], folder: pathlib.Path) -> Cost:
    """Of a step that takes a flat batch. Its pieces are compiled for an H100, in `folder`."""
    with _as_on_a_gpu() as lowered:
        graph = _as_run(step, specs)
    ops = [op for op in graph.get_operations() if not _NOT_TAKEN.search(op.name)]
    clusters = collections.defaultdict(list)
    for op in ops:
        clusters[_cluster(op)].append(op)
    ours = {call.args[0].name.decode() for call in lowered.call_args_list}
    calls = [op for op in ops if op.type in graphs.CALLS and op.get_attr("f").name in ours]
    assert len(calls) == len(ours)
    plain = [op for op in clusters.pop(None) if op.type not in _FREE_OPS and op not in calls]
    pieces = [*map(_stablehlo_of_cluster, clusters.values())]
    pieces += [_stablehlo_of_call(*call.args) for call in lowered.call_args_list]
    counts = collections.Counter(pieces)
    sources = {folder / f"piece_{index}.mlir": text for index, text in enumerate(counts)}
    programs = dict(zip(counts, accelerator.compiled_for_h100(sources), strict=True))
    launched = [(f"{op.type} {op.name}", _bytes(op)) for op in plain]
    launched += [
        (f"piece {index} {kernel['name']} {kernel['results']}", kernel["bytes"])
        for index, text in enumerate(pieces)
        for kernel in programs[text].kernels
    ]
    listing = "".join(f"{size:14,} {name}\n" for name, size in launched)
    copies = host_copies(ops)
    listing += "".join(
        f"{each.tensor.name} goes to the host for {each.reader}\n" for each in copies
    )
    return Cost(len(launched), sum(size for _, size in launched), len(copies), listing)
