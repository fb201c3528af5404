"""Whether a run worked, in a few plain sentences."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ormf.pipeline.results.facts import describe_store
from ormf.pipeline.results.incidents import Log
from ormf.pipeline.results.stored import Stored

_SETTLED = 0.02
_LAST_MINIBATCHES = 64
_WORSE = 1.5
_STRONG = 1.5  # times the strength that noise alone reaches
_MOST_ALERTS = 6
_MANY_OUTLIERS = 0.25


@dataclass(frozen=True)
class Finding:
    topic: str
    value: str
    words: str
    is_warning: bool = False


def percent(share: float) -> str:
    """Two or three digits, and never 0% or 100% for what is only close."""
    for digits in range(1, 5):
        text = f"{share:.{digits}%}"
        if share in (0, 1) or min(abs(share), abs(1 - share)) >= 10.0 ** (-digits - 1):
            return text.replace(".0%", "%")
    return "<0.001%" if share < 0.5 else ">99.999%"


def _explained(stored: Stored) -> Finding:
    share, facts = stored.record.totals.explained, describe_store(stored.record)
    if share is None:
        return Finding(
            "Explained", "–", "Not measured: the samples do not vary, or the store is of format 1."
        )
    words = (
        "of the variance about the mean is in the low-rank part" + (", outliers aside.", ".")[stored.is_drawn]
    )
    words += "".join(f" {facts[each].capitalize()}." for each in ("Set aside", "Warning") if each in facts)
    words += " Low counts are mostly noise, so a low share is usual." * (stored.is_counts and share < 0.5)
    return Finding(
        "Explained", percent(share), words, (share < 0.5 and not stored.is_counts) or "Warning" in facts
    )


def _foreground(stored: Stored) -> Finding:
    share = 1 - stored.record.totals.outlier_share
    return Finding("Explained", percent(share), "of the pixel values are matched by the background.")


def _outliers(stored: Stored) -> Finding:
    if stored.is_drawn:
        why = "Every edge counts." if stored.record.kind == "network" else "Impulses were taken out first."
        return Finding("Outliers", "–", f"Not sought while learning. {why}")
    share = stored.record.totals.outlier_share
    _, comma, mass = describe_store(stored.record)["Outliers"].partition(", ")
    words = f"of the entries are too far from the low-rank part to be noise{comma}{mass}."
    if stored.record.kind == "video":
        words = "of the pixel values are foreground, or otherwise far from the background."
    if share > _MANY_OUTLIERS:
        words += " With so many, the split is in doubt."
    return Finding("Outliers", percent(share), words, share > _MANY_OUTLIERS)


def _learning(stored: Stored) -> Finding:
    record, count = stored.record, stored.record.position.minibatches
    if "model" in record.settings or not count:
        return Finding("Learning", "Frozen", "The dictionary of another result was applied as it stood.")
    last = slice(max(count - _LAST_MINIBATCHES, 0), count)
    changes, losses = (np.nan_to_num(stored[name][last]) for name in ("dictionary_change", "loss"))
    if record.kind == "video":
        if count == 1:
            return Finding("Learning", "1 segment", "One background was learned for the whole video.")
        words = f"The background is learned for each, and changed by {percent(changes[-1])} in the last."
        return Finding("Learning", f"{count:,} segments", words)
    tail = max(len(changes) // 8, 1)
    change, loss = float(np.median(changes[-tail:])), float(np.median(losses[-tail:]))
    learned = np.r_[0, stored["learned_samples"][last]]
    # A step moves the atoms by its share of all samples, times how far its own samples would take them.
    if change > max(_SETTLED, (1 - learned[-2] / max(learned[-1], 1)) / 2):
        words = (
            f"The last steps still moved the atoms by {percent(change)} each; more samples would change them."
        )
        return Finding("Learning", "Not settled", words, True)
    if loss > _WORSE * np.median(losses) > 0:
        words = f"The last loss is {loss / np.median(losses):.1f} times the usual; the data may be changing."
        return Finding("Learning", "Not settled", words, True)
    moved = (
        f"moved the atoms by {percent(change)} each, which is little for the samples they took"
        if change
        else "did not move the atoms"
    )
    return Finding("Learning", "Settled", f"The last steps {moved}.")


def _rank(stored: Stored) -> Finding:
    record, rank, is_warning = stored.record, stored.rank, False
    if "model" in record.settings:
        words = "That is the rank of the dictionary that was applied."
    elif record.kind == "video":
        words = "The atoms that the background needs, up to 8 or --rank."
    elif stored.is_drawn:
        words = "Set by the job or by --rank; it was not chosen from the data."
    elif record.settings.get("rank"):
        words = "Given with --rank; it was not chosen from the data."
        if max(record.details.rank_evidence[rank:], default=0) > _STRONG:
            words += " Patterns well above the noise were left out."
        if (supported := record.details.supported_rank or rank) < rank:
            words += f" The data supports {supported}, and the other atoms are zero."
    elif record.details.is_short_of_memory:
        words, is_warning = (
            "The most that fits the memory, and the data may hold more; give more --memory.",
            True,
        )
    elif max(record.details.rank_evidence, default=0) <= 1:
        words, is_warning = "The least there can be: no pattern stood out from the noise.", True
    else:
        words = "Chosen from the data: the patterns that stood clearly above the noise."
    return Finding("Rank", f"{rank:,}", words, is_warning)


def unfinished(stored: Stored) -> list[str]:
    position = stored.record.position
    done = position.encoded if position.reencoded is None else position.reencoded
    words = f"The job is unfinished, at {done:,} of {position.target:,} samples. Run it again to go on."
    return [words] * (position.encoded < position.target or position.reencoded is not None)


def findings(stored: Stored) -> list[Finding]:
    if stored.record.kind == "periods":  # its factorization only serves the alerts
        return []
    first = _foreground if stored.record.kind == "video" else _explained
    return [each(stored) for each in (first, _outliers, _learning, _rank)]


def doubts(stored: Stored) -> list[str]:
    """What the report marks in amber, for the command line."""
    return [
        f"{each.topic}: {each.value}{'.' * each.words[0].isupper()} {each.words.removesuffix('.')}"
        for each in findings(stored)
        if each.is_warning
    ]


def headline(stored: Stored) -> dict[str, Any]:
    """What summary.html shows."""
    log, runs = Log.of(stored), stored.record.runs[-1:]
    news = [each.message for run in runs for each in run.incidents if each.event == "opened" and each.end]
    alerts = [f"Going on now: {each.text}." for each in log.open]
    alerts += [f"In the last run, {alert}." for run in runs for alert in (*run.alerts, *news)]
    if len(alerts) > _MOST_ALERTS:
        alerts[_MOST_ALERTS - 1 :] = [f"There are {len(alerts) - _MOST_ALERTS + 1:,} more such alerts."]
    is_watched = stored.is_timed and log.is_watched
    return {
        "name": stored.name,
        "subject": _subject(stored),
        "findings": findings(stored),
        "warnings": unfinished(stored) + alerts,
        "calm": "No incident is going on at the last sample." * (is_watched and not log.open),
    }


def _subject(stored: Stored) -> str:
    """What was split. Only the last part of the input's path is told, since a report gets passed around."""
    known = stored.record.input
    name = known.identity.removesuffix(f"#{known.variable}").replace("\\", "/")
    name = name.rstrip("/").rsplit("/", 1)[-1] or "an array in memory"
    what = known.attrs.get("long_name") or known.variable
    nouns = {"video": "frame", "image": "patch", "network": "chain", "periods": "period"}
    noun = nouns.get(stored.record.kind, "sample")
    plural = "" if stored.n_samples == 1 else "es" if noun == "patch" else "s"
    shape = " × ".join(f"{size:,}" for size in stored.features.values())
    values = f"values ({', '.join(stored.features)})" if "×" in shape else "value" + "s" * (shape != "1")
    source = f"{what} in {name}" if what else name
    return f"From {source}: {stored.n_samples:,} {noun}{plural}, each of {shape} {values}."
