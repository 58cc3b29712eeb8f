"""The result of `memory_report`, as text, as HTML and as a plot."""

import dataclasses
import os
from typing import Any

import numpy as np

from mixedgrad import _display
from mixedgrad._memory_report.usage import HeldTensor, Usage
from mixedgrad._passes.sizes import as_text

_LAYERS, _TENSORS = 8, 5  # What fits on a screen.


def _cells(tensor: HeldTensor) -> list[str]:
    name = f"{'a tile of ' * tensor.is_tiled}{tensor.op} in {tensor.layer}"
    return [name, str(tensor.shape), tensor.dtype, as_text(tensor.bytes)]


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport:
    """What `memory_report` found. Sizes are in bytes.

    Attributes:
        planned: The step with the model's options. It has `peak`, `layers` and `tensors`.
        plain: The step without them.
        options: The model's `memory_budget` and `activation_memory`, if it has any.
        weights: The size of the model's weights, which come on top of the peak.
        optimizer_state: That of the optimizer's variables, which do too.
    """

    planned: Usage
    plain: Usage
    options: dict[str, Any]
    weights: int
    optimizer_state: int

    @property
    def peak(self) -> int:
        """The most that a step holds at once, with the model's options. A budget limits this."""
        return self.planned.peak

    @property
    def total(self) -> int:
        """What the device needs for the model: the peak, the weights and the optimizer's state."""
        return self.peak + self.weights + self.optimizer_state

    def _steps(self) -> dict[str, Usage]:
        if not self.options:
            return {"at the peak": self.plain}
        return {"with the options": self.planned, "without": self.plain}

    def _opening(self) -> list[str]:
        options = " and ".join(f"{name}={value!r}" for name, value in self.options.items())
        both = f" with {options}, and {as_text(self.plain.peak)} without" if options else ""
        return [
            f"A training step takes about {as_text(self.peak)} at its peak{both}.",
            f"The weights take {as_text(self.weights)} more, and the optimizer's state "
            f"{as_text(self.optimizer_state)}, which makes {as_text(self.total)} on the device.",
        ]

    def _by_layer(self) -> dict[str, list[int]]:
        """The layers that take the largest share of either peak."""
        steps = [(usage.layers, max(usage.peak, 1)) for usage in self._steps().values()]
        names = dict.fromkeys(name for layers, _ in steps for name in layers)
        ranked = sorted(names, key=lambda n: -max(each.get(n, 0) / peak for each, peak in steps))
        rows = {name: [layers.get(name, 0) for layers, _ in steps] for name in ranked[:_LAYERS]}
        if rest := ranked[_LAYERS:]:
            sums = [sum(layers.get(name, 0) for name in rest) for layers, _ in steps]
            rows[f"{len(rest)} more"] = sums
        return rows

    def _tables(self) -> list[_display.Cells]:
        rows = ([name, *map(as_text, sizes)] for name, sizes in self._by_layer().items())
        tables: list[_display.Cells] = [[["layer", *self._steps()], *rows]]
        for label, usage in self._steps().items():
            header = [f"largest tensors {label}", "shape", "dtype", "size"]
            tables.append([header, *map(_cells, usage.tensors[:_TENSORS])])
        return tables

    def __repr__(self) -> str:
        return "\n\n".join(["\n".join(self._opening()), *map(_display.text_table, self._tables())])

    def _repr_html_(self) -> str:
        tables = "".join(map(_display.html_table, self._tables()))
        return _display.html_paragraphs(self._opening()) + tables

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws the memory over the course of a step, and each layer's part of the peak.

        Saves the picture if `path` is given, and returns the matplotlib figure.
        """
        figure, (course, bars) = _display.subplots(2, (9, 6.5))
        steps, rows = self._steps(), self._by_layer()
        for index, (label, usage) in enumerate(steps.items()):
            sizes = np.array(usage.over_time) / 2**20
            course.plot(np.linspace(0, 100, len(sizes)), sizes, label=label)
            places = np.arange(len(rows)) + 0.4 * index - 0.2 * (len(steps) - 1)
            bars.barh(places, [row[index] / 2**20 for row in rows.values()], 0.4)
        course.set(xlabel="% of the step's ops", ylabel="MiB", xlim=(0, 100), ylim=(0, None))
        bars.set_yticks(range(len(rows)), list(rows), fontsize=8)
        bars.set(xlabel="MiB at the peak", ylim=(len(rows) - 0.5, -0.5))
        figure.suptitle(self._opening()[0], fontsize=10)
        if self.options:
            course.legend(frameon=False)
        return _display.saved(figure, path)
