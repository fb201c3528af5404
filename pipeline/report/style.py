"""The look that all charts share, and the way from a chart to bytes."""

from __future__ import annotations

import io
import re
import warnings
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

INK, MUTED, RULE = "#1f2933", "#66727f", "#d5dbe1"
BLUE, RED = "#2166ac", "#c8402f"
SIGNED = colormaps["RdBu_r"].with_extremes(bad="#cfd4d9")
POSITIVE = colormaps["viridis"].with_extremes(bad="#cfd4d9")
GREY = colormaps["gray"].with_extremes(bad="#8fb4d9")
WIDTH = 10.0  # inches

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def plain(text: str, most: int = 40) -> str:
    """Users' text for a chart: on one line, short, and never read as mathematics."""
    text = _UNPRINTABLE.sub(" ", text)
    return (text if len(text) <= most else f"{text[: most - 1]}…").replace("$", r"\$")


def limits(values: Any, tail: float = 0.5) -> tuple[float, float]:
    """A range that leaves out `tail` percent of the values at each end, unless that is all that varies."""
    values = np.asarray(values)
    values = values[np.isfinite(values)]
    for each in (tail, 0) if values.size else ():
        low, high = map(float, np.percentile(values, [each, 100 - each]))
        if low < high:
            return low, high
    middle = float(values[0]) if values.size else 0.0
    return middle - (abs(middle) or 1), middle + (abs(middle) or 1)


class Chart(Figure):
    """A matplotlib figure that a notebook shows without pyplot."""

    def __init__(self, height: float) -> None:
        super().__init__((WIDTH, height), facecolor="white", layout="constrained")
        self.is_dense = False
        """Whether it is smaller as a JPEG than as a drawing."""
        self.caption = ""
        """What the chart shows, in a sentence or two."""

    def grid(self, rows: int, columns: int = 1, **options: Any) -> np.ndarray:
        panels: np.ndarray = self.subplots(rows, columns, squeeze=False, **options)
        for panel in panels.flat:
            panel.spines[["top", "right"]].set_visible(False)
            panel.spines[:].set_color(RULE)
            panel.tick_params(color=RULE, labelcolor=MUTED, labelsize=8)
            panel.locator_params(nbins=5)
            for axis in (panel.xaxis, panel.yaxis):
                axis.label.set(color=MUTED, size=9)
                axis.get_offset_text().set(color=MUTED, size=8)
        return panels

    def encoded(self, format: str, dpi: int = 120, **options: Any) -> bytes:
        data = io.BytesIO()
        with warnings.catch_warnings():
            # In SVG, the browser draws such a letter from its own fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            self.savefig(data, format=format, dpi=dpi, **options)
        return data.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded("png", dpi=100)


def head(panel: Any, text: str, size: int = 9) -> None:
    # With `y` given, matplotlib need not measure the axes to place the title.
    panel.set_title(text, loc="left", fontsize=size, color=INK, pad=4, y=1)
