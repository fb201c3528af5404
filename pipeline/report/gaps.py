"""Charts of what was filled, and of what time explains."""

from __future__ import annotations

import numpy as np
from matplotlib.ticker import PercentFormatter

from ormf.pipeline.report import style
from ormf.pipeline.report.charts import sample_axis
from ormf.pipeline.report.style import BLUE, Chart, head, plain
from ormf.pipeline.report.views import View
from ormf.pipeline.results.stored import Stored, holds

_SHOWN_ROWS, _SEARCHED_VALUES = 240, 2**22
_NINE_IN_TEN = 1.645


def draw_fills(view: View) -> Chart | None:
    """Draw a recent stretch of one feature in which readings and fills are both many."""
    stored, (n_steps, *inner) = view.stored, view.stored.features.values()
    count = min(max(_SEARCHED_VALUES // stored.record.n_features, 1), 64 * _SHOWN_ROWS, stored.n_samples)
    size = min(_SHOWN_ROWS, count)
    first = stored.n_samples - count // size * size
    shares = np.isfinite(stored["fills"][first:]).reshape(-1, size, stored.record.n_features).mean(axis=1)
    stretch, feature = map(int, np.unravel_index(np.argmax(shares * (1 - shares) ** 2), shares.shape))
    if not 0 < shares[stretch, feature] < 1:
        return None
    rows, chart = slice(first + stretch * size, first + (stretch + 1) * size), Chart(2.6)
    where, panel = (rows, *map(int, np.unravel_index(feature, (n_steps, *inner)))), chart.grid(1)[0, 0]
    x, fills, errors = (
        sample_axis(panel, stored, np.arange(rows.start, rows.stop)),
        stored["fills"][where],
        stored["fill_error"][where],
    )
    with stored.input(is_hurried=True) as source:
        is_there = source is not None and holds(source, rows.start, rows.stop)
        values = (
            source.read(rows.start, rows.stop, slice(feature, feature + 1))[:, 0]
            if source and is_there
            else None
        )
    if values is not None:
        whole, reach = np.where(np.isnan(fills), values, fills), _NINE_IN_TEN * np.nan_to_num(errors)
        panel.fill_between(
            x, whole - reach, whole + reach, color=BLUE, alpha=0.18, linewidth=0, label="Nine in ten lie here"
        )
        panel.plot(x, whole, color=BLUE, linewidth=0.8)
        panel.plot(x, values, ".-", color=style.INK, linewidth=1, markersize=2, label="Readings")
    panel.errorbar(
        x,
        fills,
        None if is_there else _NINE_IN_TEN * errors,
        fmt=".",
        color=BLUE,
        markersize=3,
        linewidth=0.6,
        label="Fills",
    )
    head(panel, plain(View(stored).names(np.array([feature]))[0], 80))
    chart.legend(loc="outside upper right", ncols=3, frameon=False, fontsize=8)
    chart.caption = "The band is 1.645 standard errors on each side."
    return chart


def draw_time(stored: Stored) -> Chart:
    names, shares = zip(*stored.record.details.time_shares, strict=True)
    chart = Chart(0.7 + 0.28 * len(names))
    panel = chart.grid(1)[0, 0]
    panel.bar_label(panel.barh(range(len(names)), shares, color=BLUE), fmt="{:.0%}", padding=3, fontsize=8)
    panel.set_yticks(range(len(names)), names)
    panel.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    chart.caption = "The shares of a feature's variance that follow time. The rest is new with each sample."
    return chart
