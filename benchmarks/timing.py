"""Timing on a noisy machine, measuring memory, and printing tables."""

import concurrent.futures
import ctypes
import multiprocessing
import pathlib
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _tune_malloc(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").mallopt(option, value)


def race(contestants: Mapping[str, Callable[[], Any]], seconds: float = 2.0) -> dict[str, float]:
    """Each one's median seconds for a call. They take turns, so that noise hits all alike."""
    # By default glibc returns memory to the system, or not, depending on what ran before. Faulting
    # it back in can take longer than the work, for any contestant.
    _tune_malloc(_M_MMAP_THRESHOLD, 2**25)
    _tune_malloc(_M_TRIM_THRESHOLD, 2**30)
    repeats = {}
    for name, call in contestants.items():
        for _ in range(3):
            call()
        start = time.perf_counter()
        call()
        repeats[name] = max(1, round(0.02 / (time.perf_counter() - start)))
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
        rounds += 1
        for name, call in list(contestants.items())[:: (-1) ** rounds]:
            start = time.perf_counter()
            for _ in range(repeats[name]):
                call()
            samples[name].append((time.perf_counter() - start) / repeats[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def resident_bytes(field: str = "VmRSS") -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024


def resident_peak(
    call: Callable[[], Any], between: Callable[[], None] = lambda: None
) -> tuple[int, int]:
    """Resident memory before a second call, and at its peak. It changes how memory is allocated."""
    _tune_malloc(_M_MMAP_THRESHOLD, 2**16)  # Give freed tensors back to the system at once.
    call()
    between()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident_bytes()
    call()
    return before, resident_bytes("VmHWM")


def _peak_growth(prepare: Callable[..., Callable[[], Any]], args: Sequence[Any]) -> int:
    before, peak = resident_peak(prepare(*args))
    return peak - before


def peak_bytes(jobs: Sequence[tuple[Callable[..., Callable[[], Any]], Sequence[Any]]]) -> list[int]:
    """For each `(prepare, args)`, how far a second call of `prepare(*args)` raises resident memory.

    Runs in a process of its own, because it changes how memory is allocated. Linux only.
    """
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return [pool.submit(_peak_growth, *job).result() for job in jobs]


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a Markdown table."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for line in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |", flush=True)
