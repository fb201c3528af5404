"""A tensor's factors: a panel for each feature dimension, with a line for each atom."""

from __future__ import annotations

from itertools import product

import numpy as np

from ormf.pipeline.report.charts import date_axis
from ormf.pipeline.report.style import Chart, plain
from ormf.pipeline.report.views import is_ordered
from ormf.pipeline.results.stored import Stored, as_labels, largest

_IN_A_PANEL, _MOST_ATOMS = 6, 96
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
    groups = np.split(atoms, range(_IN_A_PANEL, len(atoms), _IN_A_PANEL))
    chart = Chart(2.1 * len(shown) * len(groups) + 0.3)
    panels = chart.grid(len(shown) * len(groups))[:, 0]
    for panel, (group, (dim, size)) in zip(panels, product(groups, shown.items()), strict=True):
        steps = slice(0, size, 1 + size // _MOST_POINTS)
        places, ticks = np.arange(size)[steps], stored.ticks(dim, steps)
        ticks = places if ticks is None else ticks
        is_axis = is_ordered(ticks)
        lines = panel.plot(
            ticks if is_axis else places,
            np.transpose(histories[dim].oindex[version, group, steps]),
            "-" if is_axis else "o",
            linewidth=1.2,
            markersize=4,
        )
        if dim == next(iter(shown)):
            labels = [f"atom {atom}" for atom in group]
            panel.legend(lines, labels, loc=(0, 1), ncols=len(group), frameon=False, fontsize=9)
        panel.set_xlabel(plain(stored.axis_title(dim)))
        if not is_axis:
            some = slice(None, None, 1 + len(places) // _MOST_LABELS)
            labels = [plain(each, 16) for each in as_labels(ticks[some])]
            panel.set_xticks(places[some], labels, rotation=45, ha="right")
        elif ticks.dtype.kind == "M":
            date_axis(panel)
    chart.caption = "Each atom is the outer product of its factors, one for each feature dimension."
    chart.caption += f" The {len(atoms)} most used of {len(usage)} are drawn." * (len(atoms) < len(usage))
    return chart
