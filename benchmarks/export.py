"""Export our step and stock's as StableHLO, for a machine that has JAX and no TensorFlow.

The result is one zip file, which runs there as `python steps.zip`. It holds no weights, only how to
draw them.
"""

import argparse
import itertools
import json
import pathlib
import re
import zipfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import accelerator, whole_step
from mixedgrad._tf import resources

_MOST_LISTED = 16


def _recipe(values: np.ndarray, seed: int) -> dict[str, Any]:
    """How to make an array like this one."""
    recipe = {"shape": values.shape, "dtype": values.dtype.name}
    if values.size <= _MOST_LISTED:
        return recipe | {"values": values.tolist()}
    if values.min() == values.max():
        return recipe | {"values": values.flat[0].item()}
    if values.dtype.kind == "i":
        return recipe | {"seed": seed, "below": int(values.max()) + 1}
    return recipe | {"seed": seed, "mean": float(values.mean()), "deviation": float(values.std())}


def _without_paths(text: str) -> str:
    return re.sub(r'loc\("[^"]*":\d+:\d+\)', "loc(unknown)", text)


def _program(model: keras.Model, size: int) -> dict[str, Any]:
    specs = whole_step.specs_for(model, size)
    function = tf.function(accelerator.step_of_fit(model, specs), jit_compile=True, autograph=False)
    text = accelerator.for_jax(function.experimental_get_compiler_ir(*specs)(stage="stablehlo"))
    traced = function.get_concrete_function(*specs)
    arguments = [
        {
            "shape": specs[0].shape.as_list(),
            "dtype": "float32",
            "seed": 0,
            "mean": 0,
            "deviation": 1,
        },
        {"shape": [size], "dtype": "int32", "seed": 1, "below": model.output_shape[-1]},
    ]
    # A weight's seed is its place in the model, so that both steps start from the same weights.
    seeds = {id(each.value.handle): 2 + place for place, each in enumerate(model.weights)}
    for handle in traced.captured_inputs:
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=resources.variable_dtype(handle))
        arguments.append(_recipe(np.asarray(value), seeds.get(id(handle), 0)))
    aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", text)
    return {
        "stablehlo": _without_paths(text),
        "arguments": arguments,
        "updates": [list(map(int, pair)) for pair in aliases],
        "logs": sorted(traced.structured_outputs),
    }


def write(path: pathlib.Path, cases: dict[str, tuple[Callable[[], keras.Model], int]]) -> None:
    pairs = []
    for name, dtype in itertools.product(cases, accelerator.DTYPES):
        build, size = cases[name]
        pairs.append({"name": name, "dtype": dtype})
        for who, options in (("stock", None), ("ours", {"kernels": "half"})):
            pairs[-1][who] = _program(whole_step.compiled_model(build, dtype, options), size)
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(pathlib.Path(__file__).with_name("run_exported.py"), "__main__.py")
        for index, pair in enumerate(pairs):
            archive.writestr(f"{index:02}.json", json.dumps(pair))
    print(
        f"Wrote {path} ({path.stat().st_size / 2**20:.1f} MiB). Run it with JAX: python {path.name}"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("--small", action="store_true", help="one small model, for any device")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out/steps.zip"))
    given = parser.parse_args(arguments)
    write(given.out, whole_step.SMALL if given.small else whole_step.MODELS)


if __name__ == "__main__":
    main()
