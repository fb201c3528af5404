"""A network over time: its motifs' shares, and the periods that stand out."""

from __future__ import annotations

import numpy as np
from matplotlib.ticker import MaxNLocator

from ormf.pipeline.report.charts import sample_axis
from ormf.pipeline.report.pictures import draw_motif
from ormf.pipeline.report.style import BLUE, Chart, head
from ormf.pipeline.results.series import BINS
from ormf.pipeline.results.stored import Stored, as_labels, largest
from ormf.pipeline.results.summary import percent

_MOST_MOTIFS = 8
SCORE = (
    "How far the connections of a period's most surprising node pass its usual ones for that time of day, in standard "
    "deviations. The first day has nothing to be compared with, and scores 0. The numbers mark the most unusual."
)


def draw_shares(stored: Stored) -> Chart:
    shares, motifs = np.asarray(stored["shares"][: stored.n_samples]), stored["motif_history"][0]
    shown, step = largest(shares.mean(axis=0), _MOST_MOTIFS).tolist(), -(-len(shares) // BINS)
    starts = np.arange(0, len(shares), step)
    means = np.add.reduceat(shares, starts) / np.diff([*starts, len(shares)])[:, None]
    chart = Chart(1.05 * len(shown) + 0.5)
    panels = chart.grid(len(shown), 2, width_ratios=[1, 8], sharex="col")
    times = sample_axis(panels[-1, 1], stored, starts)
    for (picture, series), number in zip(panels, shown, strict=True):
        draw_motif(picture, motifs[number])
        head(series, f"Motif {number} · {percent(shares[:, number].mean())} on average")
        series.vlines(times, 0, means[:, number], BLUE, linewidth=np.clip(300 / len(starts), 0.6, 8))
        series.set_ylim(bottom=0)
        series.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        series.yaxis.set_major_formatter("{x:.0%}")
    chart.caption = (
        f"The {len(shown)} most used of {len(motifs)} motifs, and each one's share of the edges in a period's chains. "
        "A motif is a chain of nodes, set on a circle. The darker a line, the more it joins those two nodes."
    )
    return chart


def unusual_table(stored: Stored, unusual: list[tuple[int, float]]) -> list[list[str]]:
    """`unusual` has the periods with their scores, the highest first."""
    periods = np.array([period for period, _ in unusual], int)
    times, nodes = (as_labels(stored.coordinate(name, periods)) for name in ("time", "nodes"))
    rows = (
        [f"{number}. {time}", f"{score:.3g}", names or "None stands out."]
        for number, (time, (_, score), names) in enumerate(zip(times, unusual, nodes, strict=True), 1)
    )
    return [["period", "score", "the nodes behind it"], *rows]
