"""Incidents in the user's words: their labels, their features' names, and their units."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ormf.monitoring.incidents import Finding, Incident, Status
from ormf.monitoring.signs import DISAGREES, STILL, UNTIMELY
from ormf.pipeline.engine.deliveries import duration
from ormf.pipeline.engine.figures import sample_label
from ormf.pipeline.results.incidents import Entry, Log
from ormf.pipeline.results.stored import as_labels, largest
from ormf.pipeline.sources import Source
from ormf.pipeline.sources.times import as_dates
from ormf.pipeline.store.commit import Commit

_NAMED, _LISTED = 3, 20  # features in a text, and in the log
_MOST_LEVELS = 10_000


def number(value: float, digits: int) -> str:
    """Without an exponent, unless that would take a row of zeros."""
    if value and not 1e-5 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    return np.format_float_positional(value + 0.0, digits, fractional=False, trim="-")


@dataclass(frozen=True)
class Wording:
    source: Source
    commit: Commit
    log: Log
    offset: int
    """What to add to the number of one of the detector's rows to have that of the stored sample."""

    def entry(self, incident: Incident) -> Entry:
        start, end = self._label(incident.first, incident.start), self._label(incident.last, incident.end)
        if self.log.is_dated and ("T" in start) != ("T" in end):  # midnight is not to read as a whole day
            start, end = (each if "T" in each else f"{each}T00:00" for each in (start, end))
        if not incident.findings:
            text = f"there are no samples for {duration(incident.end - incident.start)}, between {start} and {end}"
            return Entry(incident, start, end, [], [], text)
        dim, is_open = self.source.layout.sample_dim, incident.status == Status.OPEN
        when = f"at {dim} {start}" if start == end else f"from {dim} {start} to {end}"
        group, findings = self.log.group, incident.findings
        channels = [self._named(each.channel, group)[0] for each in findings[:_NAMED]]
        if group > 1 and findings[0].sign != STILL and (outliers := self._outliers(incident)):
            group, findings = 1, outliers
        names = [self._named(each.channel, group) for each in findings[:_LISTED]]
        what = self._all_still(incident) or "; ".join(map(_clause, findings[:_NAMED], names))
        if (more := incident.n_channels - _NAMED) > 0 and not self._all_still(incident):
            what += f"; and {more:,} more {'was' if more == 1 else 'were'} unusual"
        text = f"{f'from {dim} {start} on' if is_open else when}, {what}"
        return Entry(incident, start, "" if is_open else end, [name for name, _ in names], channels, text)

    def listed(self, incident: Incident, findings: list[Finding]) -> str:
        """Name some of an incident's findings, or all its channels if they are all that were kept."""
        count = incident.n_channels if len(findings) == len(incident.findings) else len(findings)
        n_features = self.source.layout.n_features
        if count * self.log.group >= n_features > _NAMED:
            return f"all {n_features:,} features"
        names = "; ".join(self._named(each.channel, self.log.group)[0] for each in findings[:_NAMED])
        return names + f" and {count - _NAMED:,} more" * (count > _NAMED)

    def _all_still(self, incident: Incident) -> str:
        """A logger that has stopped is one fault, however many features it has."""
        still = [each for each in incident.findings if each.sign == STILL]
        if len(still) <= max(_NAMED, len(incident.findings) / 2):
            return ""
        values = {each.value for each in still}
        what = (
            "had no values" if values == {None} else "stayed at 0" if values <= {0, None} else "stood still"
        )
        return f"{self.listed(incident, still)} {what}"

    def _label(self, row: int, time: float) -> str:
        if self.log.is_dated:
            return str(np.datetime_as_string(as_dates(time), unit="auto"))
        label = sample_label(self.source, self.commit.record.order, max(row + self.offset, 0))
        return label.removeprefix(f"{self.source.layout.sample_dim} ")

    def _named(self, channel: int, group: int) -> tuple[str, str | None]:
        """Return a channel's name, and its units after a space. One of several features has none at all."""
        first, last = channel * group, min((channel + 1) * group, self.source.layout.n_features) - 1
        name, units = self._feature(first)
        if group == 1:
            return name, units
        return name + f" to {self._feature(last)[0]}" * (first < last), None

    def _feature(self, feature: int) -> tuple[str, str]:
        layout, words = self.source.layout, []
        place = dict(
            zip(layout.features, np.unravel_index(feature, tuple(layout.features.values())), strict=True)
        )
        for dim, step in place.items():
            values = layout.coords[dim].values[step : step + 1] if dim in layout.coords else np.array([step])
            words.append(f"{dim} " * (values.dtype.kind not in "OUST") + as_labels(values)[0])
        own = layout.coords.get("units")
        units = layout.attrs.get("units", "") if own is None else own.isel(place, "ignore").values.item()
        return ", ".join(words), f" {units}".rstrip()

    def _outliers(self, incident: Incident) -> tuple[Finding, ...]:
        """Return the largest stored outliers of its channels at its worst, which tell their features apart."""
        stored, sample = self.commit.as_stored(), incident.worst + self.offset
        if sample < 0:
            return ()
        index = tuple(map(int, np.unravel_index(sample, tuple(self.source.layout.samples.values()))))
        outliers = np.ravel(stored["outliers"][index])
        noise = np.ravel(stored["noise_history"][int(stored["dictionary_version"][index])])
        is_blamed = np.isin(
            np.arange(len(outliers)) // self.log.group, [each.channel for each in incident.findings]
        )
        levels = np.divide(np.abs(outliers), noise, out=np.zeros(len(noise)), where=is_blamed & (noise > 0))
        chief = replace(incident.findings[0], sign=DISAGREES)
        return tuple(
            replace(chief, channel=each, deviation=float(outliers[each]), levels=float(levels[each]))
            for each in largest(levels, _NAMED, 0).tolist()
        )


def _clause(finding: Finding, named: tuple[str, str | None]) -> str:
    name, units = named
    if finding.value is None:
        return f"{name} had no values"
    if units is None:
        what = (
            "stood still"
            if finding.sign == STILL
            else f"were too {'high' if finding.deviation > 0 else 'low'}"
        )
        return f"{name} {what}"
    if finding.sign == STILL:
        return f"{name} stayed at {number(finding.value, 6)}{units}"
    if finding.levels is None:
        return f"{name} was {number(finding.value, 6)}{units}, though it is usually constant"
    side, usual = (
        "above" if finding.deviation > 0 else "below",
        "usual" if finding.sign == UNTIMELY else "expected",
    )
    levels = f"over {_MOST_LEVELS:,}" if finding.levels > _MOST_LEVELS else f"{max(finding.levels, 1):,.0f}"
    size = f"{number(abs(finding.deviation), 3)}{units}"
    return f"{name} was {size} {side} its {usual} value ({levels} noise level{'s' * (levels != '1')})"
