"""Runs and times exported steps. It is the `__main__.py` of their zip file, and needs only JAX."""

import json
import statistics
import sys
import time
import zipfile
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp

STEPS_AT_ONCE, ROUNDS = 10, 7


def drawn(recipe: dict[str, Any]) -> jax.Array:
    shape, dtype = recipe["shape"], recipe["dtype"]
    if "values" in recipe:
        return jnp.broadcast_to(jnp.array(recipe["values"], dtype), shape)
    key = jax.random.key(recipe["seed"])
    if "below" in recipe:
        return jax.random.randint(key, shape, 0, recipe["below"], dtype)
    normal = jax.random.normal(key, shape, "float32")
    return (recipe["mean"] + recipe["deviation"] * normal).astype(dtype)


class Step:
    """A compiled step with its variables, which each call updates in place."""

    def __init__(self, program: dict[str, Any]) -> None:
        self.program, self.arguments = program, list(map(drawn, program["arguments"]))
        backend, options = jax.extend.backend.get_backend(), jax.extend.backend.get_compile_options
        self.compiled = backend.compile_and_load(
            program["stablehlo"], jax.devices()[:1], options(1, 1)
        )
        self.scratch = self.compiled.get_compiled_memory_stats().temp_size_in_bytes

    def run(self, count: int) -> dict[str, float]:
        """Waits for the device, and gives the last step's logs."""
        for _ in range(count):
            results = self.compiled.execute(self.arguments)
            for argument, result in self.program["updates"]:
                self.arguments[argument] = results[result]
        return {name: float(results[i]) for i, name in enumerate(self.program["logs"])}


def row(case: dict[str, Any]) -> list[str]:
    stock, ours = steps = Step(case["stock"]), Step(case["ours"])
    firsts = [step.run(1)["loss"] for step in steps]
    logs, seconds = {}, {stock: [], ours: []}
    for turn in range(ROUNDS):
        for step in steps[:: (-1) ** turn]:
            start = time.perf_counter()
            logs[step] = step.run(STEPS_AT_ONCE)
            seconds[step].append((time.perf_counter() - start) / STEPS_AT_ONCE)
    theirs, own = map(statistics.median, seconds.values())
    return [
        *(case["name"], case["dtype"], f"{1e3 * theirs:.2f} ms", f"{own / theirs:.3f}"),
        f"{ours.scratch / stock.scratch:.2f}",
        *(
            f"{first:.4f} to {logs[step]['loss']:.4f}"
            for first, step in zip(firsts, steps, strict=True)
        ),
        f"{logs[ours]['skipped_steps']:.0f}",
    ]


def main() -> None:
    jax.config.update("jax_enable_x64", True)  # The optimizers count in int64.
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Ratios are ours over stock's.\n")
    print("| Model | dtype | Stock's time | Time | Scratch | Stock's mean loss | Ours | Skipped |")
    print("|---" * 8 + "|")
    with zipfile.ZipFile(sys.argv[0]) as archive:
        for name in sorted(each for each in archive.namelist() if each.endswith(".json")):
            print("|", " | ".join(row(json.loads(archive.read(name)))), "|", flush=True)


if __name__ == "__main__":
    main()
