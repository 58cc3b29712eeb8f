"""Compiles StableHLO for an H100 that isn't there, and models the time of the result.

This runs as a script, in an environment that has JAX's CUDA compiler and no TensorFlow. For each
file named on the command line, it prints a line of JSON.
"""

import dataclasses
import json
import math
import os
import pathlib
import re
import sys
from collections.abc import Iterator

BYTES_PER_SECOND = 3.35e12
OPERATIONS_PER_SECOND = {"f32": 494e12, "f16": 989e12, "bf16": 989e12}
FLOAT8_OPERATIONS_PER_SECOND = 1979e12
SECONDS_PER_LAUNCH = 2e-6

# A `GpuTargetConfigProto`, with the figures of an H100 SXM.
_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
}
"""
_NO_KERNEL = {"bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?")


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    dims: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = 8 if self.dtype == "pred" else int(re.search(r"\d+", self.dtype)[0])
        return math.prod(self.dims) * bits // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


def _arrays(shape: str) -> list[Array]:
    return [
        Array(dtype, tuple(int(dim) for dim in dims.split(",") if dim))
        for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", shape)
    ]


def _operations(target: str, attributes: str, operands: list[Array], result: Array) -> int:
    """The multiplications and additions of a call to cuBLAS or cuDNN."""
    if "cublas" in target:
        axes = re.search(r'"lhs_contracting_dimensions":\[(.*?)\]', attributes)[1]
        terms = math.prod(operands[0].dims[int(axis)] for axis in re.findall(r"\d+", axes))
        return 2 * math.prod(result.dims) * terms
    filters, outputs = operands[1], result
    if "BackwardInput" in target:
        outputs = operands[0]
    elif "BackwardFilter" in target:
        filters, outputs = result, operands[1]
    channels = filters.dims[re.search(r"dim_labels=\w+_(\w+)->", attributes)[1].index("o")]
    return 2 * math.prod(outputs.dims) * math.prod(filters.dims) // channels


def kernels(hlo: str) -> Iterator[dict[str, object]]:
    """Each kernel of an optimized program's entry computation, with its roofline time."""
    values: dict[str, list[Array]] = {}
    for line in hlo[hlo.index("\nENTRY") :].split("\n}")[0].splitlines()[2:]:
        name, shape, opcode, arguments, attributes = _INSTRUCTION.fullmatch(line).groups("")
        results = values[name] = _arrays(shape)
        if opcode in ("while", "conditional"):
            raise ValueError(f"The model has no time for control flow. Received: {name}.")
        if opcode in _NO_KERNEL:
            continue
        operands = [array for each in re.findall(r"%[^\s,]+", arguments) for array in values[each]]
        target = re.search(r'custom_call_target="(.*?)"', attributes)
        arithmetic = 0.0
        if target and re.search("cublas|cudnn.conv", target[1]):
            results = results[:-1]  # The last one is the library's scratch.
            speed = OPERATIONS_PER_SECOND.get(operands[0].dtype, FLOAT8_OPERATIONS_PER_SECOND)
            arithmetic = _operations(target[1], attributes, operands, results[0]) / speed
        traffic = sum(array.bytes for array in (*operands, *results)) / BYTES_PER_SECOND
        yield {
            "name": target[1] if target else name,
            "operands": list(map(str, operands)),
            "results": list(map(str, results)),
            "seconds": max(traffic, arithmetic) + SECONDS_PER_LAUNCH,
        }


def main(paths: list[pathlib.Path]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    from jax.experimental import topologies
    from jax.extend.mlir import ir
    from jax.interpreters import mlir
    from jaxlib import xla_client

    topology = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    options = xla_client.CompileOptions()
    # Tuning needs the device, and without it cuBLAS stands for whichever product would win.
    options.env_option_overrides = [
        ("xla_gpu_autotune_level", 0),
        ("xla_gpu_enable_triton_gemm", False),
    ]
    devices = xla_client.DeviceList(tuple(topology.devices))
    for path in paths:
        with mlir.make_ir_context():
            module = ir.Module.parse(path.read_text())
            program = topology.devices[0].client.compile(module, devices, options)
        hlo = program.hlo_modules()[0].to_string()
        path.with_suffix(".hlo").write_text(hlo)
        scratch = program.get_compiled_memory_stats().temp_size_in_bytes
        print(json.dumps({"scratch": scratch, "kernels": list(kernels(hlo))}), flush=True)


if __name__ == "__main__":
    main([pathlib.Path(argument) for argument in sys.argv[1:]])
