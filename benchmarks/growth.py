"""How time and memory grow with calls, sources and ops, at ten times the size."""

import functools
import pathlib
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import mixedgrad as mg
from benchmarks.timing import peak_bytes, print_table


def _calls(count: int, tape: type) -> Any:
    x = tf.ones(2)
    with tape(persistent=True) as recording:
        recording.watch(x)
        results = [tf.sin(x * float(index)) for index in range(count)]
    return [recording.gradient(y, x) for y in results]


def _sources(count: int, tape: type) -> Any:
    sources = [tf.constant(index / count) for index in range(count)]
    with tape() as recording:
        recording.watch(sources)
        y = tf.sin(tf.range(5.0 * count) * tf.reduce_sum(tf.stack(sources)))
    return recording.jacobian(y, sources)


def _chain(count: int, x: tf.Tensor) -> tf.Tensor:
    for _ in range(count):
        x = tf.sin(x)
    return x


def _ops(count: int, tape: type) -> Any:
    x = tf.ones(4096)
    with tape() as recording:
        recording.watch(x)
        y = _chain(count, x)
    return recording.gradient(y, x)


def _ops_forward(count: int, _: type) -> Any:
    return mg.jvp(functools.partial(_chain, count), (tf.ones(4096),), (tf.ones(4096),))


# The work, its smaller size, and whether it is traced instead of run.
WORK = {
    "`gradient` calls on one tape, traced": (_calls, 300, True),
    "`gradient` calls on one tape, eager": (_calls, 300, False),
    "Scalar sources of an eager Jacobian with 5 times as many outputs": (_sources, 100, False),
    "Ops in a gradient, traced": (_ops, 500, True),
    "Ops in a gradient, eager": (_ops, 1000, False),
    "Ops in `jvp`, eager": (_ops_forward, 1000, False),
}


def job(name: str, times: float, tape: type = mg.GradientTape) -> Callable[[], Any]:
    work, size, traced = WORK[name]
    call = functools.partial(work, int(size * times), tape)
    return lambda: tf.function(call, autograph=False).get_concrete_function() if traced else call()


def _seconds(call: Callable[[], Any]) -> float:
    """Of a first call, since a second would find its trace in a cache."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(out: pathlib.Path) -> None:
    peaks = iter(peak_bytes([(job, (name, times)) for name in WORK for times in (10, 1)]))
    rows = []
    for name, (work, size, _) in WORK.items():
        for tape in (mg.GradientTape, tf.GradientTape):
            job(name, 0.1, tape)()
        small, large = (_seconds(job(name, times)) for times in (1, 10))
        stock = (
            "" if work is _ops_forward else f"{small / _seconds(job(name, 1, tf.GradientTape)):.2f}"
        )
        memory = " and ".join(f"{peak / 2**20:.0f}" for peak in [next(peaks), next(peaks)][::-1])
        rows.append([name, f"{size:,}", stock, f"{large / small:.1f}", memory])
    header = ["Work", "Size", "Time over stock's", "Time at 10 times the size", "MiB at both sizes"]
    print_table("Growth", header, rows)
