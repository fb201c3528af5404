"""What a store holds, in words, and how far its dictionary has moved."""

from __future__ import annotations

import numpy as np

from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record

_NAMED_CODES = 3
_NO_BETTER = 0.97  # of the mean's error, which is about as closely as the entries set aside measure it


def drift(place: Place, record: Record, old: int, new: int, codes: np.ndarray) -> float:
    """The relative size of the part of `codes` @ version `old` that version `new` cannot express."""
    history = record.array(place, "dictionary_history")
    rank, values = history.shape[1], history.open()
    gram = np.zeros((2 * rank, 2 * rank))
    width, step = (history.shape[2], history.chunks[2]) if len(history.shape) > 2 else (1, 1)
    step = max(min(step, 2**21 * width // int(np.prod(history.shape[1:]))), 1)
    for start in range(0, width, step):
        where = (slice(None), slice(start, start + step))[: len(history.shape) - 1]
        both = np.vstack(
            [values[(version, *where)].reshape(rank, -1) for version in (old, new)], dtype=np.float64
        )
        both[:, np.isnan(both).any(axis=0)] = 0  # features that came later
        gram += both @ both.T
    own, cross = gram[:rank, :rank], gram[:rank, rank:]
    lost = own - cross @ np.linalg.pinv(gram[rank:, rank:], rcond=1e-10, hermitian=True) @ cross.T
    moments = codes.T.astype(np.float64) @ codes
    return float(np.sqrt(max(np.sum(moments * lost), 0) / (np.sum(moments * own) or 1)))


def shape_text(sizes: dict[str, int]) -> str:
    return "(" + ", ".join(f"{name}: {size}" for name, size in sizes.items()) + ")"


def describe_store(record: Record) -> dict[str, str]:
    position, share = record.position, record.totals.explained
    facts = {"Samples": f"{record.n_samples:,}, each of shape {shape_text(dict(record.input.features))}"}
    if position.encoded < position.target or position.reencoded is not None:
        facts["Unfinished"] = (
            f"{position.learned:,} of {position.target:,} learned; run the job again to go on"
        )
    details, totals = record.details, record.totals
    if record.arrays:
        facts["Dictionary"] = f"{record.rank} atoms, in {position.versions:,} version(s)"
        if details.supported_rank not in (None, record.rank):
            facts["Dictionary"] += f"; the data supports {details.supported_rank}, and the others are zero"
        if details.is_short_of_memory:
            facts["Dictionary"] += "; more --memory would allow more atoms"
    if details.noise_model.description:
        facts["Noise"] = details.noise_model.description
    if share is not None:
        facts["Explained"] = f"{share:.2%} of the variance about the mean, outliers aside"
    if details.held_out:
        error, of_mean, ratio = details.held_out
        facts["Set aside"] = (
            f"the error on hidden entries is {error:.3g}, against {of_mean:.3g} for each feature's mean"
        )
        if (
            not error < 1.5 * ratio * of_mean + 1e-300
        ):  # one feature with large numbers has all the say in those
            facts["Set aside"] = f"the error on hidden entries is {ratio:.1%} of that of each feature's mean"
        if ratio > _NO_BETTER:
            facts["Warning"] = "the model predicts no better than each feature's mean"
    if details.time_shares:
        facts["Follows"] = ", ".join(
            f"{name} ({share:.0%})" for name, share in details.time_shares if share >= 0.01
        )
    if details.no_reading:
        codes = ", ".join(
            f"{code:.7g} in {count:,} feature(s)" for code, count in details.no_reading[:_NAMED_CODES]
        )
        facts["No reading"] = f"{codes}: a likely code for “no reading”, and so an outlier"
    if details.n_angles:
        facts["Angles"] = f"{details.n_angles:,} feature(s) are taken for directions in degrees"
    facts["Outliers"] = f"{totals.outlier_share:.2%} of entries"
    if totals.mass:
        facts["Outliers"] += f", holding {totals.outlier_mass / totals.mass:.2%} of the absolute values"
    return facts
