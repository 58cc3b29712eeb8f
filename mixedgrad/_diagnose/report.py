"""The result of `diagnose`, as text, as HTML and as a plot."""

import dataclasses
import html
import math
import os
from typing import Any

LIMITS = {  # The smallest number, the smallest with full precision, and the largest.
    "float16": (2.0**-24, 2.0**-14, 65504.0),
    "bfloat16": (2.0**-126, 2.0**-126, 3.39e38),
    "float32": (2.0**-126, 2.0**-126, 3.40e38),
}
_COLUMNS = ("error", "stock_error", "floor", "underflow", "overflow")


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


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `diagnose` found.

    Attributes:
        rows: A `Row` for each trainable weight.
        dtype: The half dtype that the model computes in, or "float32".
        stock_scale: The loss scale that the stock tape was given.
        overflowing_layers: The largest float32 activation of each layer whose dtype can't hold it.
    """

    rows: list[Row]
    dtype: str
    stock_scale: float
    overflowing_layers: dict[str, float]

    def _table(self) -> list[list[str]]:
        body = [
            [row.path + " *" * row.negligible, *(_percent(getattr(row, name)) for name in _COLUMNS)]
            for row in self.rows
        ]
        return [["path", *_COLUMNS], *body]

    def _notes(self) -> list[str]:
        notes = [
            f"Gradients in {self.dtype} against float32."
            f" The stock tape's loss scale is {self.stock_scale:g}."
        ]
        if any(row.negligible for row in self.rows):
            notes.append("* The true gradient is zero: errors are shares of the whole gradient.")
        notes += [
            f"Layer '{name}' overflows {self.dtype}: its activations reach {peak:.3g}. "
            "Keep it in float32 (dtype='float32'), with the layers that read it."
            for name, peak in self.overflowing_layers.items()
        ]
        if self.dtype == "float32":
            notes.append("No layer computes in half precision: set a half policy before building.")
        elif not self.overflowing_layers:
            notes.append("No layer's output overflows on this batch.")
        return notes

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([path.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for path, *cells in table
        ]
        return "\n".join([*lines, "", *self._notes()])

    def _repr_html_(self) -> str:
        lines = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line)
            for index, line in enumerate(self._table())
            for tag in ["td" if index else "th"]
        ]
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>{notes}"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws each weight's range of gradient sizes against the dtype's limits.

        Saves the picture if `path` is given, and returns the matplotlib figure.
        """
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError(
                "Plotting needs matplotlib, which isn't installed. Run: pip install matplotlib"
            ) from error
        rows = [row for row in self.rows if not row.negligible and row.sizes[-1] > 0]
        figure, axes = pyplot.subplots(figsize=(9, 1.8 + 0.22 * len(rows)), layout="constrained")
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
        if path is not None:
            figure.savefig(path, dpi=120)
            pyplot.close(figure)
        return figure
