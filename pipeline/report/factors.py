"""A tensor's factors: a panel for each feature dimension, with a line for each of the most used atoms."""

from __future__ import annotations

import numpy as np

from ormf.pipeline.report.charts import date_axis
from ormf.pipeline.report.style import Chart, plain
from ormf.pipeline.report.views import is_ordered
from ormf.pipeline.results.stored import Stored, as_labels, largest

_MOST_ATOMS = 6
_MOST_POINTS = 2000
_MOST_LABELS = 40


def draw_factors(stored: Stored, usage: np.ndarray) -> Chart:
    atoms, version = largest(usage, _MOST_ATOMS), stored.record.position.versions - 1
    histories = {
        dims[2]: stored[name]
        for name in stored.record.arrays
        if name.startswith("factor_") and (dims := list(stored.sizes(name)))[:2] == ["version", "atom"]
    }
    shown = {dim: size for dim, size in stored.features.items() if size > 1}
    chart = Chart(2.1 * len(shown) + 0.3)
    for panel, (dim, size) in zip(chart.grid(len(shown))[:, 0], shown.items(), strict=True):
        steps = slice(0, size, 1 + size // _MOST_POINTS)
        places, ticks = np.arange(size)[steps], stored.ticks(dim, steps)
        ticks = places if ticks is None else ticks
        is_axis = is_ordered(ticks)
        lines = panel.plot(
            ticks if is_axis else places,
            np.transpose(histories[dim].oindex[version, atoms, steps]),
            "-" if is_axis else "o",
            linewidth=1.2,
            markersize=4,
        )
        panel.set_xlabel(plain(stored.axis_title(dim)))
        if not is_axis:
            some = slice(None, None, 1 + len(places) // _MOST_LABELS)
            labels = [plain(each, 16) for each in as_labels(ticks[some])]
            panel.set_xticks(places[some], labels, rotation=45, ha="right")
        elif ticks.dtype.kind == "M":
            date_axis(panel)
    labels = [f"atom {atom}" for atom in atoms]
    chart.legend(lines, labels, loc="outside upper center", ncols=len(atoms), frameon=False, fontsize=9)
    chart.caption = "Each atom is the outer product of its factors, one for each feature dimension."
    chart.caption += f" The {len(atoms)} most used of {len(usage)} are drawn." * (len(atoms) < len(usage))
    return chart
