"""The three steps for counts.

Coding shares each count out among the
atoms, under a Dirichlet prior. B is then what each atom was given of each feature, and A the sum of its codes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.sparse import csr_array

from ormf.batches import only_counts, sparse_blocks, with_values
from ormf.kernels.counts import code_counts, events_per_count
from ormf.kernels.reference_counts import surprises
from ormf.kernels.threads import map_pieces
from ormf.learner.counts.model import CountModel, CountSummaries
from ormf.learner.losses import CUTOFF
from ormf.learner.search import report

T = TypeVar("T")

_CODE_PRIOR = 1.0  # events that the average lends to each sample
_ATOM_PRIOR = 1.0  # to each feature's atoms
_DISPERSION_PRIOR = 10.0  # and to its dispersion
_TOLL = 1.0  # events that each atom in use costs a sample, where codes are to be sparse
_BRAKE = 8.0  # rates that are a tenth too high halve the dispersion
_LEAST_RATE, _MOST_COUNT = 1e-12, 1e12
SWEEPS, CODE_TOLERANCE = 200, 1e-3
_WARM_SWEEPS, _ATOM_TOLERANCE, _DISPERSION_EVERY = 2, 3e-4, 5


@dataclass(frozen=True)
class CountCoding:
    """All is in each sample's own `units`."""

    units: np.ndarray
    """The size of a count in each sample, as (samples,). It is larger in a deep one, whose counts each say less."""
    counts: csr_array
    codes: np.ndarray
    rates: np.ndarray
    """The fit at each stored entry."""
    kept: np.ndarray
    """Each stored entry, less most of a burst."""
    sums: np.ndarray
    """See `code_counts`."""


class Coded(NamedTuple):
    """All that a digest and an encoding need of a `CountCoding`. It is little enough to fetch from a GPU."""

    units: np.ndarray
    codes: np.ndarray
    sums: np.ndarray
    deviances: np.ndarray
    bursts: np.ndarray
    """Their places among the stored entries."""


def depths(batch: csr_array) -> np.ndarray:
    """Return each sample's total, less its largest value, which may be a burst."""
    values = with_values(batch, np.fmax(batch.data, 0, dtype=np.float64))
    return np.asarray(values.sum(axis=1) - values.max(axis=1).toarray().ravel())


class CountCoder:
    """Steps 1 and 2 under one model. It is safe to call from several threads."""

    def __init__(self, model: CountModel) -> None:
        self.model, self.unit = model, model.unit
        self.dispersion = (model.dispersion / self.unit).astype(np.float32)
        self.worth, self.atoms = events_per_count(self.dispersion), np.maximum(model.atoms, _LEAST_RATE)
        self.features = np.vstack([self.atoms, self.dispersion, self.worth], dtype=np.float32).T.copy()
        self.exposure = (self.atoms @ self.worth).astype(np.float32)
        events = model.mean * self.exposure + 1e-30
        self.shares = (events / events.sum() + 1 / model.rank).astype(np.float32) / 2
        self.prior = _CODE_PRIOR * self.shares

    def scaled(self, batch: csr_array) -> tuple[np.ndarray, csr_array]:
        """Return each sample's unit, and its counts in that, with gaps for those of unknown features."""
        values = np.minimum(batch.data, min(_MOST_COUNT * self.unit, 1e38)) / np.float32(self.unit)
        units = np.full(batch.shape[0], self.unit)
        if self.model.concentration < np.inf:
            units *= 1 + depths(batch) / self.model.concentration
            values *= np.repeat(self.unit / units, np.diff(batch.indptr)).astype(np.float32)
        if not self.model.known.all():
            values[~self.model.known[batch.indices]] = np.nan
        return units, with_values(batch, values)

    def __call__(
        self, batch: csr_array, codes: np.ndarray | None = None, sweeps: int = SWEEPS, toll: float = 0.0
    ) -> CountCoding:
        """Code (samples, features), from these `codes` if any are given. `toll` is as for `code_counts`."""
        codes = np.zeros((batch.shape[0], self.model.rank), np.float32) if codes is None else codes.copy()
        units, counts = self.scaled(batch)
        fixed = self.features, self.exposure, self.prior
        limits = sweeps, CODE_TOLERANCE, CUTOFF, toll
        found = code_counts(batch.indptr, batch.indices, counts.data, *fixed, codes, limits)
        return CountCoding(units, counts, codes, *found)

    def each_block(self, batch: csr_array, finish: Callable[[csr_array, Coded], T]) -> list[T]:
        """Code blocks of samples side by side, and `finish` each on its thread. What cannot be a count is a gap."""

        def work(rows: slice) -> T:
            coding = self(only_counts(block := batch[rows]))
            bursts = np.flatnonzero(coding.kept < coding.counts.data)
            return finish(
                block, Coded(coding.units, coding.codes, coding.sums, self.deviances(coding), bursts)
            )

        return map_pieces(work, sparse_blocks(batch))

    def summarise(self, coding: CountCoding | Coded) -> CountSummaries:
        sums, atoms, unit, known = coding.sums.T.copy(), self.atoms, self.unit, self.model.known
        (gaps, bursts, unseen, squares, kept), codes = sums[-5:], coding.codes.astype(np.float64) * unit
        count, total, moments = len(codes), codes.sum(axis=0), codes.T @ codes
        squares = np.maximum(squares * unit**2 + np.einsum("kj,kj->j", moments @ atoms, atoms), 0)
        rates = np.maximum(total @ atoms - unseen * unit, 1e-300)
        # Too high a dispersion inflates the rates, and their residuals would then raise it further.
        inflation = 1 - unit * (kept + 2 * np.sqrt(kept + 1)) / np.maximum(rates, unit)
        most = rates * self.model.dispersion * np.exp(-_BRAKE * np.maximum(inflation, 0))
        squares = np.where(inflation > 0, np.minimum(squares, most), squares)
        surplus, observed = sums[:-5], (count - gaps) * known
        surplus *= unit / self.worth
        surplus -= total[:, None]
        surplus *= atoms
        scatter = moments - np.outer(total, total) / count
        return CountSummaries(
            count * 1.0, total / count, scatter, observed, observed - bursts, surplus, squares, rates
        )

    @cached_property
    def _usual_deviances(self) -> tuple[np.ndarray, np.ndarray]:
        """About what chance gives a sample like the mean, against its number of events. Both are logarithms."""
        profile, depths = (self.shares / self.exposure) @ self.atoms * self.worth, np.arange(0.0, 30, 2)
        rates = (np.exp(depth) * profile for depth in depths)
        return depths, np.log([np.sum(2 * each * np.log1p(0.5 / each)) for each in rates])

    def deviances(self, coding: CountCoding) -> np.ndarray:
        """Each sample's, with its bursts."""
        entries = with_values(coding.counts, surprises(coding.counts.data, coding.rates))
        return self.deviances_from(coding.codes, entries @ self.worth.astype(np.float64))

    def deviances_from(self, codes: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """The `sums` are those of each sample's `surprises`, in events."""
        return np.asarray(np.maximum(2 * (sums + codes @ self.exposure), 0))

    def losses(self, coding: CountCoding | Coded) -> np.ndarray:
        """Each sample's deviance, over what is usual at its depth."""
        usual = np.interp(np.log1p(coding.codes @ self.exposure), *self._usual_deviances)
        deviances = coding.deviances if isinstance(coding, Coded) else self.deviances(coding)
        return np.asarray(deviances / np.exp(usual))


def _exposure(summaries: CountSummaries) -> np.ndarray:
    """Each feature's A. A feature that is all bursts still learns from them."""
    return np.outer(summaries.mean, np.maximum(summaries.weight, 0.1 * summaries.observed))


def moved(summaries: CountSummaries, change: np.ndarray) -> CountSummaries:
    """The same summaries for atoms that have moved by `change`."""
    return replace(summaries, surplus=summaries.surplus - _exposure(summaries) * change)


def update(model: CountModel, summaries: CountSummaries) -> tuple[CountModel, CountSummaries]:
    """Step 3. Also returns the summaries, for the new atoms."""
    if not summaries.mean.any():
        return model, summaries
    exposure = _exposure(summaries)
    given = np.maximum(summaries.surplus + exposure * model.atoms, 0)
    # A rare feature is drawn towards having the same share in all atoms. Its total stays as it is.
    totals, lent = given.sum(axis=0), _ATOM_PRIOR * model.unit
    atoms = given + lent * (summaries.mean / summaries.mean.sum())[:, None]
    atoms *= totals / (totals + lent)
    atoms = np.divide(atoms, exposure, out=model.atoms.copy(), where=exposure > 0)
    rates, lent = summaries.rates + 1e-300, _DISPERSION_PRIOR * model.unit
    usual = np.median((summaries.squares / rates)[rates >= rates.mean() / 2])
    changed = replace(
        model,
        atoms=atoms,
        dispersion=np.maximum((summaries.squares + lent * usual) / (rates + lent), model.unit),
        mean=summaries.mean,
        covariance=summaries.scatter / summaries.count,
    )
    return changed, replace(summaries, surplus=given - exposure * atoms)


def refit(
    model: CountModel,
    counts: csr_array,
    passes: int,
    past: CountSummaries | None = None,
    is_sparse: bool = False,
) -> tuple[CountModel, CountSummaries]:
    """The three steps on samples at hand, with momentum, until the atoms hardly move. `past` sums up other samples.

    The dispersions hold still for some passes at a time, or they and the momentum would swing each other up. Any
    wider cone of atoms fits as well, so with `is_sparse` they are drawn to where each sample needs few of them.
    """
    blocks, first, ahead, run = [counts[rows] for rows in sparse_blocks(counts)], model, model, 0
    codes: dict[int, np.ndarray] = {}

    def summarise(coder: CountCoder, toll: float, block: int) -> CountSummaries:
        coding = coder(blocks[block], codes.get(block), _WARM_SWEEPS if block in codes else 12, toll)
        codes[block] = coding.codes
        return coder.summarise(coding)

    for number in range(passes):
        report(model.rank)
        toll = _TOLL * (is_sparse and number >= _DISPERSION_EVERY)
        summaries = reduce(add, map_pieces(partial(summarise, CountCoder(ahead), toll), range(len(blocks))))
        summaries = summaries + moved(past, ahead.atoms - first.atoms) if past else summaries
        last, (model, summaries) = model, update(ahead, summaries)
        if toll:  # or the atoms would grow to make up for it
            sizes = last.atoms.sum(axis=1, keepdims=True) / (model.atoms.sum(axis=1, keepdims=True) + 1e-300)
            model = replace(model, atoms=model.atoms * sizes)
        step = model.atoms - last.atoms
        metric = step / (model.atoms + last.atoms + 1e-300) / model.dispersion
        gone, along = (summaries.mean @ np.vecdot(metric, each) for each in (step, model.atoms - ahead.atoms))
        run, is_due = (
            run + 1 if along > 0 else 0,
            number < _DISPERSION_EVERY or not (number + 1) % _DISPERSION_EVERY,
        )
        # A step is small beside the atoms' own error, which is 1 for each of their entries.
        if (
            number > _DISPERSION_EVERY < run + 3
            and gone * summaries.count < _ATOM_TOLERANCE * model.atoms.size
        ):
            break
        atoms = np.maximum(model.atoms + step * (run / (run + 3)), model.atoms / 2)
        ahead = replace(model, atoms=atoms, dispersion=model.dispersion if is_due else ahead.dispersion)
    return model, summaries
