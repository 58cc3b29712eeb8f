"""The result of `diagnose`, as text, as HTML and as a plot."""

import dataclasses
import math
import os
from typing import Any

from mixedgrad import _display

LIMITS = {  # The smallest number, the smallest with full precision, and the largest.
    "float16": (2.0**-24, 2.0**-14, 65504.0),
    "bfloat16": (2.0**-126, 2.0**-126, 3.39e38),
    "float32": (2.0**-126, 2.0**-126, 3.40e38),
}
_COLUMNS = ("error", "stock_error", "floor", "underflow", "overflow")
_WORST_ROWS, _WORST_LAYERS = 8, 2  # What fits on a screen.


@dataclasses.dataclass(frozen=True)
class Row:
    """One trainable weight. Errors are relative L2 errors against the float32 gradient.

    Attributes:
        path: The weight's path.
        error: The error on mixedgrad's tape. NaN if the weight gets no gradient.
        stock_error: The error on the stock tape, at the report's `stock_scale`.
        floor: The error that the forward pass's rounding causes, which no backward pass can undo.
        underflow: The share of the gradient's entries that, unscaled, round to 0 in the dtype.
        overflow: The share that is too large for it.
        sizes: The 1st percentile, the median and the largest of the nonzero entries' sizes.
        negligible: Whether the true gradient is zero. Errors are then relative to the whole
            model's gradient.
    """

    path: str
    error: float
    stock_error: float
    floor: float
    underflow: float
    overflow: float
    sizes: tuple[float, ...]
    negligible: bool


def _percent(share: float) -> str:
    return f"{share:.2%}" if math.isfinite(share) else str(share)


def _has_no_gradient(row: Row) -> bool:
    return row.negligible and math.isnan(row.error)


def _badness(row: Row) -> float:
    if _has_no_gradient(row):
        return -1
    return math.inf if math.isnan(row.error) else row.error


def _cells(row: Row) -> list[str]:
    if _has_no_gradient(row):
        return [f"{row.path} (no gradient)", *["-"] * len(_COLUMNS)]
    return [row.path + " *" * row.negligible, *(_percent(getattr(row, name)) for name in _COLUMNS)]


def _table(rows: list[Row]) -> _display.Cells:
    return [["path", *_COLUMNS], *map(_cells, rows)]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `diagnose` found. It prints the verdict and the worst weights, and `full()` has all.

    Attributes:
        verdict: "safe", "safe after stabilize", "use bfloat16", or "not safe" where neither of
            those would help: the data or the weights are at fault, or rounding is.
        reason: Why, in a sentence or two.
        trouble: The op and the layer where the forward pass first leaves the range, or `None`.
        rows: A `Row` for each trainable weight, in the model's order.
        dtype: The half dtype that the model computes in, or "float32".
        stock_scale: The loss scale that the stock tape was given.
        overflowing_layers: The largest float32 activation of each layer whose dtype can't hold it.
    """

    rows: list[Row]
    dtype: str
    stock_scale: float
    overflowing_layers: dict[str, float]
    verdict: str
    reason: str
    trouble: str | None

    def _opening(self) -> list[str]:
        start = [f"The trouble starts where {self.trouble}."] if self.trouble else []
        return [f"{self.verdict.capitalize()}. {self.reason}", *start]

    def _worst_first(self) -> list[Row]:
        return sorted(self.rows, key=_badness, reverse=True)

    def _notes(self, rows: list[Row], layers: int | None) -> list[str]:
        notes = [
            f"Gradients in {self.dtype} against float32."
            f" The stock tape's loss scale is {self.stock_scale:g}."
        ]
        if any(row.negligible and not _has_no_gradient(row) for row in rows):
            notes.append("* The true gradient is zero: errors are shares of the whole gradient.")
        notes += [
            f"Layer '{name}' overflows {self.dtype}: its activations reach {peak:.3g}."
            for name, peak in list(self.overflowing_layers.items())[:layers]
        ]
        if self.dtype == "float32":
            notes.append("No layer computes in half precision: set a half policy before building.")
        return notes

    def _text(self, weights: int | None, layers: int | None) -> str:
        rows = self._worst_first()[:weights]
        lines = [_display.text_table(_table(rows))]
        if len(rows) < len(self.rows):
            lines.append(f"... and {len(self.rows) - len(rows)} more weights in report.full()")
        return "\n".join([*self._opening(), "", *lines, "", *self._notes(rows, layers)])

    def full(self) -> str:
        """The report with every weight and every overflowing layer."""
        return self._text(None, None)

    def __repr__(self) -> str:
        return self._text(_WORST_ROWS, _WORST_LAYERS)

    def _repr_html_(self) -> str:
        rows = self._worst_first()
        lines = self._opening(), self._notes(rows, _WORST_LAYERS)
        opening, notes = map(_display.html_paragraphs, lines)
        worst, rest = map(
            _display.html_table, map(_table, (rows[:_WORST_ROWS], rows[_WORST_ROWS:]))
        )
        folded = f"<details><summary>The other weights</summary>{rest}</details>"
        return opening + worst + (folded if rows[_WORST_ROWS:] else "") + notes

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws each weight's range of gradient sizes against the dtype's limits.

        Saves the picture if `path` is given, and returns the matplotlib figure.
        """
        rows = [row for row in self.rows if not row.negligible and row.sizes[-1] > 0]
        figure, axes = _display.subplots(1, (9, 1.8 + 0.22 * len(rows)))
        low, median, high = ([row.sizes[i] for row in rows] for i in range(3))
        places = range(len(rows))
        axes.hlines(places, low, high, linewidth=3, label="1st percentile to largest")
        axes.plot(median, places, "o", color="black", markersize=4, label="median")
        smallest, normal, largest = LIMITS[self.dtype]
        # bfloat16's limits are so far out that showing them always would squeeze the data flat.
        left, right = min([*low, 1e-9]) / 10, max([*high, 1e5]) * 10
        for start, stop, color, label in (
            (left, smallest, "tab:red", f"outside {self.dtype}"),
            (smallest, normal, "tab:orange", "losing digits"),
            (largest, right, "tab:red", None),
        ):
            if max(start, left) < min(stop, right):
                axes.axvspan(start, stop, color=color, alpha=0.2, linewidth=0, label=label)
        axes.set_yticks(places, [row.path for row in rows], fontsize=8)
        axes.set(xscale="log", xlim=(left, right), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel(
            f"size of the unscaled gradient ({self.dtype}: {smallest:.0e} to {largest:.1e})"
        )
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        return _display.saved(figure, path)
