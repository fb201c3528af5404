"""Atoms and samples, drawn as what they are: pictures, maps, motifs, curves or named weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from ormf.errors import OrmfError
from ormf.pipeline.output_files import Location, checked_output
from ormf.pipeline.report import style
from ormf.pipeline.report.style import BLUE, RED, Chart, head, limits, plain
from ormf.pipeline.report.views import Split, View
from ormf.pipeline.results.modes import Modes
from ormf.pipeline.results.series import Envelope, read_scores
from ormf.pipeline.results.stored import Stored, largest
from ormf.pipeline.results.summary import percent
from ormf.pipeline.store.atomic import replacing

_MOST_ATOMS, _MOST_MODES = 256, 8
_ATOM_BARS, _SAMPLE_BARS = 12, 8
_MOST_COLUMNS = 200  # bars that fit side by side
_PANELS_MARK = "ormf panels"
_CAPTIONS = {
    "picture": "Each is a picture, on a scale of its own.",
    "map": "Grey marks where there is no data.",
    "motif": "Each motif is a chain of nodes, set on a circle from the top clockwise. The darker a line, the "
    "more the motif joins those two nodes.",
    "line": "Each is a curve over the features.",
    "bars": "Each is a weight for each feature, in the input's order.",
}


def _aspect(view: View, values: np.ndarray) -> float:
    """Height over width of a panel."""
    if view.form in ("picture", "map"):
        return float(np.clip(values.shape[0] / values.shape[1], 0.25, 1.5))
    bars = 0.5 if _ATOM_BARS < len(values) <= _MOST_COLUMNS else 0.06 * min(len(values), _ATOM_BARS) + 0.1
    return {"motif": 1.0, "line": 0.45, "bars": bars}[view.form]


def draw_plane(
    panel: Any, values: np.ndarray, ticks: list[Any], colours: Any, low: float, high: float
) -> Any:
    """A map if `ticks` holds the coordinates down and across, and otherwise a picture."""
    shape = "equal" if 0.2 < values.shape[0] / values.shape[1] < 5 else "auto"
    if ticks:
        panel.set_box_aspect(np.clip(values.shape[0] / values.shape[1], 0.25, 1.5))
        return panel.pcolormesh(*ticks[::-1], values, cmap=colours, vmin=low, vmax=high, rasterized=True)
    panel.set(xticks=[], yticks=[])
    panel.spines[:].set_visible(True)
    if values.ndim == 3:
        return panel.imshow(np.nan_to_num((values - low) / (high - low)).clip(0, 1), aspect=shape)
    return panel.imshow(values, cmap=colours, vmin=low, vmax=high, aspect=shape)


def _plane(panel: Any, view: View, values: np.ndarray, colours: Any, low: float, high: float) -> Any:
    return draw_plane(panel, values, view.ticks if view.form == "map" else [], colours, low, high)


def scale_of(values: Any, positive: Any = style.POSITIVE) -> tuple[Any, float, float]:
    """Colours and their range: about 0 for what has both signs."""
    low, high = limits(values)
    if min(-low, high) > 0.1 * max(-low, high):
        return style.SIGNED, -max(-low, high), max(-low, high)
    return positive, low, high


def _scale(view: View, values: Any) -> tuple[Any, float, float]:
    return scale_of(values, style.POSITIVE if view.form == "map" else style.GREY)


def colour_bar(chart: Chart, image: Any, panels: Any, units: str = "", shrink: float = 0.8) -> Any:
    bar = chart.colorbar(image, ax=panels, location="bottom", aspect=30 * np.size(panels), shrink=shrink)
    bar.ax.tick_params(labelsize=8, labelcolor=style.MUTED, color=style.RULE)
    bar.ax.spines[:].set_visible(False)
    bar.set_label(plain(units), size=8, color=style.MUTED)
    bar.locator = MaxNLocator(5)
    return bar


def _line(panel: Any, view: View, values: np.ndarray, colour: str) -> None:
    envelope = Envelope(len(values))
    envelope.add(0, values)
    x = envelope.positions if view.ticks[0] is None else view.ticks[0][envelope.positions]
    if envelope.is_thinned:
        panel.fill_between(x, envelope.low[:, 0], envelope.high[:, 0], color=colour, linewidth=0.6)
    else:
        panel.plot(x, values, color=colour, linewidth=1.1)


def _bars(panel: Any, view: View, values: np.ndarray, chosen: np.ndarray, colour: Any) -> None:
    panel.barh(range(len(chosen)), np.nan_to_num(values[chosen]), color=colour, height=0.7)
    panel.set_yticks(range(len(chosen)), [plain(name, 24) for name in view.names(chosen)])
    panel.set_ylim(len(chosen) - 0.5, -0.5)
    panel.tick_params(axis="y", length=0, labelcolor=style.INK)
    panel.axvline(0, color=style.RULE, linewidth=0.8)


def _weights(panel: Any, view: View, values: np.ndarray) -> None:
    """Draw a bar for each feature, or for the largest of very many. Either way they keep their order."""
    is_upright = _ATOM_BARS < len(values) <= _MOST_COLUMNS
    chosen = np.sort(_largest(np.abs(values), _MOST_COLUMNS if is_upright else _ATOM_BARS))
    colours = [BLUE if weight < 0 else RED for weight in values[chosen]]
    if not is_upright:
        return _bars(panel, view, values, chosen, colours)
    panel.vlines(chosen, 0, np.nan_to_num(values), colours, linewidth=min(150 / len(values), 6))
    named = chosen[:: math.ceil(len(values) / _ATOM_BARS)]
    panel.set_xticks(named, [plain(name, 10) for name in view.names(named)], rotation=90, size=6)


def draw_motif(panel: Any, weights: np.ndarray) -> None:
    turns = 2 * np.pi * np.arange(len(weights)) / (len(weights) + 1)
    nodes, weights = np.c_[np.sin(turns), np.cos(turns)], np.nan_to_num(weights)
    pairs = np.argwhere(np.triu(weights, 1) > 0.1 * weights.max())
    strengths = weights[tuple(pairs.T)] / (weights.max() or 1)
    colours = [(BLUE, each) for each in strengths.clip(0, 1).tolist()]
    panel.add_collection(LineCollection(list(nodes[pairs]), colors=colours, linewidths=0.4 + strengths))
    panel.plot(*nodes.T, "o", color=style.INK, markersize=2.2)
    panel.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect="equal", xticks=[], yticks=[])
    panel.set_axis_off()


def _largest(sizes: np.ndarray, count: int) -> np.ndarray:
    """All in their own order, if they are few."""
    return largest(sizes, count) if len(sizes) > count else np.arange(len(sizes))


def _name_axes(panels: np.ndarray, view: View) -> None:
    if view.form in ("map", "line"):
        for panel in panels[-1]:
            panel.set_xlabel(plain(view.stored.axis_title(view.dims[-1])))
    for panel in panels[:, 0] if view.form == "map" else ():
        panel.set_ylabel(plain(view.stored.axis_title(view.dims[0]), 24))


def _patch_sheet(view: View, order: list[int]) -> Chart:
    atoms = np.stack(view.atoms(order))
    columns = min(len(atoms), 16)
    rows, side = math.ceil(len(atoms) / columns), atoms.shape[1] + 1
    sheet = np.ones((rows * side - 1, columns * side - 1, 3))
    for place, atom in enumerate(np.nan_to_num(atoms)):
        top, left = place // columns * side, place % columns * side
        shade = 0.5 + 0.5 * np.atleast_3d(atom) / (np.abs(atom).max() or 1)
        sheet[top : top + side - 1, left : left + side - 1] = shade
    chart = Chart(style.WIDTH * rows / 16 + 0.1)
    panel = chart.grid(1)[0, 0]
    panel.imshow(sheet, interpolation="none")
    panel.set_axis_off()
    chart.caption = "Each atom is a small patch, with mid-grey for 0. The most used come first, row by row."
    return chart


def _draw_patterns(view: View, patterns: dict[str, np.ndarray], words: str) -> Chart:
    first, is_map = next(iter(patterns.values())), view.form == "map"
    columns = {"picture": 4, "motif": 5}.get(view.form, 3)
    columns = 2 if len(patterns) in (1, 2, 4) and view.form != "motif" else columns
    rows = math.ceil(len(patterns) / columns)
    chart = Chart(rows * (min(style.WIDTH / columns, 4) * _aspect(view, first) + 0.25 + 0.6 * is_map) + 0.4)
    chart.is_dense = view.form in ("picture", "motif") or len(patterns) > 2 * _MOST_MODES
    panels = chart.grid(rows, columns, sharey=is_map)
    _name_axes(panels, view)
    for panel in panels.flat[len(patterns) :]:
        panel.remove()
    for panel, (title, values) in zip(panels.flat, patterns.items(), strict=False):
        head(panel, title)
        if view.form == "motif":
            draw_motif(panel, values)
        elif view.form == "line":
            _line(panel, view, values, BLUE)
        elif view.form == "bars":
            _weights(panel, view, values)
        else:
            image = _plane(panel, view, values, *_scale(view, values))
            if is_map:
                colour_bar(chart, image, panel, view.units * (title == "Mean"))
    is_signed = first.ndim == 2 and any(-low == high for _, low, high in map(scale_of, patterns.values()))
    colours = "Red is above 0 and blue below." * (is_signed and view.form == "picture")
    some = "The largest are shown." * (view.form == "bars" and len(first) > _MOST_COLUMNS)
    chart.caption = " ".join(filter(None, [words, _CAPTIONS[view.form], some, colours, view.left_out]))
    return chart


def draw_atoms(view: View, usage: np.ndarray) -> Chart:
    stored, order = view.stored, largest(usage, _MOST_ATOMS).tolist()
    if stored.record.kind == "image":
        return _patch_sheet(view, order)
    order = order[: max(np.count_nonzero(usage), 1)]
    noun = "Motif" if view.form == "motif" else "Atom"
    titles = [f"{noun} {number} · {percent(usage[number])}" for number in order]
    words = f"Above each atom is its share of the {'counts' if stored.is_counts else 'sum of squared codes'}."
    words += f" These are the {len(order)} most used of {stored.rank}." * (len(order) < stored.rank)
    return _draw_patterns(view, dict(zip(titles, view.atoms(order), strict=True)), words)


def draw_modes(view: View, modes: Modes) -> Chart:
    count = min(len(modes.shares), _MOST_MODES)
    patterns = {
        f"Mode {each + 1} · {percent(modes.shares[each])}": modes.patterns[each] for each in range(count)
    }
    words = "The principal components of the low-rank part, each with its share of the variance."
    words += " Each feature is scaled by its standard deviation." * modes.are_standardized
    words += f" These are the first {count} of {len(modes.shares)}." * (count < len(modes.shares))
    mean = {} if modes.are_standardized else {"Mean": modes.mean}
    shown = {title: view.shown(values) for title, values in (mean | patterns).items()}
    return _draw_patterns(view, shown, words)


def _split_planes(chart: Chart, panels: np.ndarray, view: View, split: Split) -> None:
    stored, is_video = view.stored, view.stored.record.kind == "video"
    if stored.record.input.dtype == "uint8" and (is_video or split.input.ndim == 3):
        colours, low, high = style.GREY, 0.0, 255.0
    else:
        colours, low, high = _scale(view, [split.input, split.low_rank])
    for panel, values in zip(panels, (split.input, split.low_rank), strict=False):
        image = _plane(panel, view, values, colours, low, high)
    if split.input.ndim == 3:  # in their own colours, on a pale ground
        is_outlier = np.nan_to_num(split.outliers).any(axis=2, keepdims=True)
        _plane(
            panels[2], view, np.where(is_outlier, split.input, high - 0.06 * (high - low)), None, low, high
        )
        return
    most = limits(np.r_[0, np.abs(split.outliers[split.outliers != 0])])[1]
    marks = _plane(panels[2], view, split.outliers, style.SIGNED, -most, most)
    if not is_video:
        colour_bar(chart, image, panels[:2], view.units)
        colour_bar(chart, marks, panels[2], view.units)


def draw_split(view: View, split: Split) -> Chart:
    """Input, low-rank part and outliers, side by side."""
    is_video = view.stored.record.kind == "video"
    parts = split.input, split.low_rank, split.misfit if view.form == "bars" else split.outliers
    aspect = _aspect(view, split.input[:_SAMPLE_BARS] if view.form == "bars" else split.input)
    chart = Chart(3.25 * aspect + (0.45 if is_video else 0.9 if view.form in ("map", "picture") else 0.5))
    chart.is_dense = view.form == "picture"
    panels = chart.grid(1, 3, sharey=view.form != "line")
    _name_axes(panels, view)
    regular = "Background" if is_video else "Low-rank part"
    first = "Input" if split.is_true_input else f"{regular} + outliers"
    last = "Difference, in noise levels" if view.form == "bars" else "Outliers"
    for panel, title in zip(panels[0], (first, regular, last), strict=True):
        head(panel, title)
    if view.form in ("picture", "map", "motif"):
        _split_planes(chart, panels[0], view, split)
        return chart
    panels[0, 1].sharex(panels[0, 0]) if view.form == "bars" else panels[0, 1].sharey(panels[0, 0])
    for panel, values, colour in zip(panels[0], parts, (style.MUTED, BLUE, RED), strict=True):
        if view.form == "line":
            _line(panel, view, values, colour)
        else:
            _bars(panel, view, values, _largest(np.abs(split.misfit), _SAMPLE_BARS), colour)
    if view.units:
        (panels[0, 0].set_ylabel if view.form == "line" else panels[0, 0].set_xlabel)(plain(view.units))
    return chart


def draw_sample(stored: Stored, sample: int | None = None, side: int = 480, is_titled: bool = False) -> Chart:
    """One sample, by default the most unusual."""
    if sample is None:
        sample = [*read_scores(stored, 1).unusual, (0, 0.0)][0][0]
    if not 0 <= sample < stored.n_samples:
        raise OrmfError(
            f"There is no sample {sample}: {stored.name} holds {stored.n_samples:,}, counted from 0."
        )
    view = View(stored, side)
    with stored.input() as source:
        chart = draw_split(view, view.split(sample, source))
    if is_titled:
        chart.set_figheight(chart.get_figheight() + 0.3)
        chart.suptitle(plain(f"{view.name} {stored.label(sample)}".strip(), 100), size=10, color=style.INK)
    return chart


def save_panels(result_path: Location, png_path: Location, frame: int | None = None) -> None:
    """One picture of a frame's input, background and outliers. By default the frame is the most unusual."""
    stored = Stored.at(result_path)
    path = checked_output(png_path, [stored.place.url], lambda head: _PANELS_MARK.encode() in head)
    chart = draw_sample(stored, frame, side=640)
    chart.set_figheight(chart.get_figheight() + 0.15)
    for panel in chart.axes[:3]:
        head(panel, panel.get_title("left"), size=12)
    with replacing(path) as file:
        file.write(chart.encoded("png", metadata={"Software": _PANELS_MARK}))
