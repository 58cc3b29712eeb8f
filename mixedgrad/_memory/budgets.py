"""What a `memory_budget` comes to in bytes."""

import math
import re
from typing import Any

from mixedgrad._checks import is_number, require
from mixedgrad._tf import devices

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i)?)?b")
# Of the free memory. The rest is for the batch, the results and the allocator's gaps.
_AUTO_SHARE = 0.8
_LEAST = 1000  # A smaller number was meant as gigabytes, or as a share.


def _named(budget: Any) -> Any:
    found = _SIZE.fullmatch(budget.strip().lower()) if isinstance(budget, str) else None
    if found is None:
        return budget
    return float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")


def _is_auto(budget: Any) -> bool:
    return isinstance(budget, str) and budget == "auto"


def require_valid(budget: Any) -> None:
    size = _named(budget)
    require(
        budget is None or _is_auto(budget) or (is_number(size) and size >= _LEAST),
        'be a size such as "6GiB" or "500MB", a number of bytes of at least 1,000, or "auto" (for '
        "a share, use activation_memory)",
        memory_budget=budget,
    )


def bytes_in(budget: Any, device: str) -> float:
    if _is_auto(budget):
        return _AUTO_SHARE * devices.free_bytes(device)
    return math.inf if budget is None else float(_named(budget))
