"""One step of the learner on some pictures, with what is hidden as gaps.

The pictures are coded on the grid's probes, and those codes are carried to each block of cells in turn.
"""

from __future__ import annotations

import numpy as np

from ormf.device import Device
from ormf.kernels.threads import map_pieces, run_ranges
from ormf.learner import method_for
from ormf.learner.coding import Coding, code
from ormf.learner.growth import CLEAR, Residual
from ormf.learner.model import Model
from ormf.learner.summaries import Summaries, summarise
from ormf.settings import LearnerSettings
from ormf.video.background import noise
from ormf.video.background.model import Background
from ormf.video.grid import GAP

_LENIENCE = 1.5  # times a cell's noise level, since what is clearly an object has been left out already
_LEAST_VARIANCE = 0.02  # of a code, so that the gain stays free
_NEW_ATOMS = 2
_FAINTEST = 0.5  # times the atom that noise alone would give, which is less than the levels' floors suggest
_OFF_CENTRE, _LOUD, _MOST_OFF = 0.5, 1.5, 0.01  # in noise levels, and the share of the probes that may be
_FEW = 8  # pictures, which say little of a probe
_BLOCK_CELLS = 3072
_GROUP = 8  # pictures whose noise is summed together, whatever the number of threads

Cells = slice | np.ndarray


def _model(background: Background, cells: Cells) -> Model:
    """The background in some cells, as the learner's model. Each plane of a cell is a feature."""
    rank = len(background.usual)
    atoms = background.atoms.reshape(rank, 3, -1)[..., cells].astype(np.float64).reshape(rank, -1)
    levels = np.tile(_LENIENCE / background.per_noise.ravel()[cells].astype(np.float64), 3)
    method = method_for(LearnerSettings(), len(levels), Device())
    model = Model.certain(method, atoms, levels, levels, np.ones(len(levels), bool))
    return model.with_codes(background.usual, np.diag(np.maximum(1 - background.usual**2, _LEAST_VARIANCE)))


def _batch(background: Background, pictures: np.ndarray, hidden: np.ndarray, cells: Cells) -> np.ndarray:
    values = pictures.reshape(len(pictures), 3, -1)[..., cells]
    batch = np.add(values, np.float32(background.grid.bias), order="C")
    np.copyto(batch, np.nan, where=(values == GAP) | hidden.reshape(len(hidden), 1, -1)[..., cells])
    return batch.reshape(len(batch), -1)


def _coded(background: Background, pictures: np.ndarray, hidden: np.ndarray) -> Coding:
    probes = background.grid.probes
    return code(_model(background, probes), _batch(background, pictures, hidden, probes))


def _patterns(coding: Coding, is_relit: bool) -> np.ndarray:
    """Orthonormal codes of the patterns that recur in the residuals. New light counts however strong it is."""
    if np.count_nonzero(coding.trust) < 3:
        return np.empty((len(coding.codes), 0))
    codes, strengths = Residual.of(coding).recurring(is_relit, _NEW_ATOMS, np.random.default_rng(0))
    return np.linalg.qr(codes[:, strengths > CLEAR])[0]


def _grown(
    old: Background, coding: Coding, pictures: np.ndarray, hidden: np.ndarray, is_relit: bool
) -> Background:
    """With an atom for each pattern."""
    codes = (_patterns(coding, is_relit) / np.sqrt(len(pictures))).astype(np.float32)
    atoms, grown = np.zeros((codes.shape[1], *pictures.shape[1:]), np.float32), old
    for i in range(len(pictures) if len(atoms) else 0):
        filled = pictures[i : i + 1].copy()
        usual = old.render(coding.codes[i : i + 1].astype(np.float32), filled)
        residual = np.subtract(filled[0], usual[0], dtype=np.float32)
        residual *= ~hidden[i]
        for atom, amount in zip(atoms, codes[i], strict=True):
            atom += amount * residual
    for atom in atoms:
        grown = grown.with_atom(atom)
    return grown


def _fitted(
    old: Background, coding: Coding, pictures: np.ndarray, hidden: np.ndarray, memory: float
) -> tuple[np.ndarray, np.ndarray]:
    """The new atoms, and the mean of the codes' outer products."""
    atoms = np.empty((len(old.atoms), 3, old.grid.n_cells), np.float32)

    def fit(cells: slice) -> np.ndarray:
        model = _model(old, cells)
        counts = np.full(len(model.noise), memory)
        past = Summaries(
            memory, model.mean, memory * model.covariance, np.zeros_like(model.atoms), *[counts] * 4
        )
        summaries = past + summarise(coding.carried_to(model, _batch(old, pictures, hidden, cells)))
        atoms[..., cells] = model.method.constraint.fit_atoms(model, summaries, None).atoms.reshape(
            len(atoms), 3, -1
        )
        return summaries.moments / summaries.count

    blocks = [slice(first, first + _BLOCK_CELLS) for first in range(0, old.grid.n_cells, _BLOCK_CELLS)]
    return atoms.reshape(old.atoms.shape), map_pieces(fit, blocks)[0]


def _noise_sums(
    new: Background,
    pictures: np.ndarray,
    codes: np.ndarray,
    hidden: np.ndarray,
    white: np.ndarray,
    freedom: np.ndarray,
) -> np.ndarray:
    sums = np.zeros((-(-len(pictures) // _GROUP), 8, *new.grid.shape), np.float32)

    def work(first: int, last: int) -> None:
        for group in range(first, last):
            here = slice(group * _GROUP, (group + 1) * _GROUP)
            filled = pictures[here].copy()
            left_out = hidden[here] | (filled[:, 0] == GAP)
            backgrounds = new.render(codes[here], filled)
            noise.add_products(filled, backgrounds, left_out, white, freedom[here], noise.CAP, sums[group])

    run_ranges(work, len(sums), pictures.size)
    return sums.sum(axis=0)


def is_settled(background: Background, pictures: np.ndarray, hidden: np.ndarray) -> bool:
    """Whether a step has nothing to learn: the residuals are centred, no larger than the noise, and do not recur."""
    coding = _coded(background, pictures, hidden)
    residuals = _LENIENCE * np.nan_to_num(coding.z - coding.fit())
    counts = np.maximum(np.count_nonzero(coding.z == coding.z, axis=0), _FEW)
    is_off = (np.abs(residuals.sum(axis=0)) > _OFF_CENTRE * counts) | (
        (residuals**2).sum(axis=0) > _LOUD**2 * counts
    )
    return is_off.mean() < _MOST_OFF and not _patterns(coding, False).size


def step(
    old: Background, pictures: np.ndarray, hidden: np.ndarray, is_relit: bool, memory: float, most: int
) -> tuple[Background, np.ndarray]:
    """Learn from pictures with their `hidden` cells left out, and return their new codes too.

    The old background counts as `memory` pictures. The new one has the atoms that stand out from the noise, up
    to `most`, the strongest first.
    """
    grid, coding = old.grid, _coded(old, pictures, hidden)
    grown = _grown(old, coding, pictures, hidden, is_relit)
    coding = coding if grown is old else _coded(grown, pictures, hidden)
    atoms, moments = _fitted(grown, coding, pictures, hidden, memory)

    root, count = np.linalg.cholesky(moments).T, memory + len(pictures)
    probed = root @ (grid.probed(atoms) * grid.probed(old.per_noise)).reshape(len(atoms), -1)
    energies, axes = np.linalg.eigh(probed @ probed.T)
    rank = np.clip(np.sum(energies > _FAINTEST**2 * probed.shape[1] / count), 1, most)
    axes = axes[:, ::-1][:, :rank]
    axes = axes * np.where(np.linalg.solve(root.T, coding.codes.sum(axis=0)) @ axes < 0, -1, 1)
    codes = np.ascontiguousarray(coding.codes @ np.linalg.solve(root, axes), np.float32)
    atoms = np.tensordot((axes.T @ root).astype(np.float32), atoms, 1)
    new = Background(grid, atoms, codes.mean(axis=0, dtype=np.float64), old.covariance.copy())

    # A picture that an atom was fitted to shows less than its share of the noise.
    freedom = np.maximum(1 - np.sum(codes**2, axis=1) / np.float32(count), 0)
    sums = _noise_sums(new, pictures, codes, hidden, old.white, freedom)
    new.covariance[:] = noise.blend(old.covariance, memory, sums)
    return new, codes
