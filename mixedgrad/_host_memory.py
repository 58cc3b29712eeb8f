"""The memory of this machine, or of the container that this process runs in.

psutil reports the machine's. A container's limit is only in the files of its control group.
"""

import contextlib
import pathlib
from collections.abc import Iterator

import psutil

_ROOT = pathlib.Path("/")
# For versions 2 and 1: the folder, the files of the limit and of the use, and the part of that use
# which is a cache of files, and can be had back.
_LAYOUTS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        *("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
        *("memory.usage_in_bytes", "total_inactive_file"),
    ),
}


def _limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of the process's group, and of each one around it that has a limit."""
    listing = _ROOT / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, name = line.split(":", 2)
        group = pathlib.PurePath(name.lstrip("/"))
        for each in (group, *group.parents) if controller in _LAYOUTS else ():
            mount, limit, use, cache = _LAYOUTS[controller]
            folder = _ROOT / mount / each
            with contextlib.suppress(
                OSError, ValueError
            ):  # It isn't mounted, or its limit is "max".
                most, used = (int((folder / file).read_text()) for file in (limit, use))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield most, used - int(counts.get(cache, 0))


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(most for most, _ in _limits())])


def free_bytes() -> int:
    return min([psutil.virtual_memory().available, *(most - used for most, used in _limits())])
