"""Non-negative atoms are the parts that the samples were mixed from."""

import numpy as np
import pytest
from planted import relative_error
from scipy.optimize import linear_sum_assignment, nnls

from ormf import ORMF
from ormf.kernels.pivoting import solve_nonneg


def bumps(rng, count):
    places, widths = rng.random((count, 1)), rng.uniform(0.03, 0.2, (count, 1))
    return np.exp(-0.5 * ((np.linspace(0, 1, 150) - places) / widths) ** 2)


def scene(parts=3, n=4000, purest=1.0, variability=0.0, noise=0.01, outliers=0.0, seed=0):
    """Smooth spectra that all overlap, mixed under uneven light: the data, without noise, and the spectra."""
    rng = np.random.default_rng(seed)
    spectra = np.array([0.15 + rng.random(5) @ bumps(rng, 5) for _ in range(parts)])
    shares = rng.dirichlet([0.3] * parts, 8 * n)
    shares = shares[shares.max(axis=1) <= purest][:n] * rng.uniform(0.7, 1.3, (n, 1))
    clean = shares @ spectra
    for share, spectrum in zip(shares.T, spectra, strict=True):
        ways = rng.normal(size=(n, 12)) * variability / np.arange(1, 13)
        clean += np.outer(share, spectrum) * (ways @ bumps(rng, 12))
    data = clean + rng.normal(0, noise, clean.shape)
    return np.where(rng.random(data.shape) < outliers, rng.uniform(0, 8, data.shape), data), clean, spectra


def worst_angle(atoms, truth):
    cosines = truth @ atoms.T / np.linalg.norm(truth, axis=1, keepdims=True)
    return np.degrees(np.arccos(min(cosines[linear_sum_assignment(cosines, maximize=True)].min(), 1)))


def fit_error(model, data, clean):
    return relative_error(model.inverse_transform(model.transform(data)), clean)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "kind",
    [{}, {"noise": 0}, {"purest": 0.75}, {"parts": 4, "variability": 0.03}, {"parts": 6, "outliers": 0.1}],
    ids=str,
)
def test_the_atoms_are_the_materials(kind, seed):
    data, clean, spectra = scene(**kind, seed=seed)
    model = ORMF(nonneg=True).fit(data)
    assert model.n_components_ == len(spectra)
    assert worst_angle(model.components_, spectra) < 1.5
    assert fit_error(model, data, clean) < 0.01


def test_a_given_rank_is_used_for_how_the_materials_vary():
    data, clean, _ = scene(variability=0.03, noise=0.003)
    few, many = (fit_error(ORMF(rank, nonneg=True).fit(data), data, clean) for rank in (3, 9))
    assert many < few / 2


@pytest.mark.parametrize("rank", [None, 6])
@pytest.mark.parametrize("seed", range(2))
def test_there_may_be_more_parts_than_directions(rank, seed):
    """A bump that moves around a ring has a plain rank of 3, but no three non-negative atoms hold it."""
    rng, places = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, 120, endpoint=False)
    clean = rng.uniform(0.5, 1, (3000, 1)) * (1 + np.cos(places - rng.choice(places[::30], (3000, 1))))
    data = clean + rng.normal(0, 0.01, clean.shape)
    model = ORMF(rank, nonneg=True).fit(data)
    assert model.n_components_ == (rank or 4)
    assert fit_error(model, data, clean) < 0.005


@pytest.mark.parametrize("seed", range(3))
def test_a_material_that_comes_later_becomes_an_atom_and_takes_the_place_of_its_mixture(seed):
    rng, spectra = np.random.default_rng(seed), scene(4, seed=seed)[2]
    shares = rng.dirichlet([0.3] * 4, 6000)
    shares[:2000, 2:] = shares[:2000, 2:3] * [1, 0]
    shares[2000:4000, 3] = shares[2000:4000, 0] = shares[2000:4000, 0] / 2  # first with another
    shares[2000:3000] = shares[:1000]
    data = shares @ spectra + rng.normal(0, 0.01, (6000, 150))
    model = ORMF(nonneg=True)
    ranks = [model.partial_fit(piece).n_components_ for piece in np.split(data, 6)]
    assert ranks == [3, 3, 3, 4, 4, 4]
    assert worst_angle(model.components_, spectra) < 1.5
    assert fit_error(model, data, shares @ spectra) < 0.005


@pytest.mark.parametrize("seed", range(5))
def test_pivoting_matches_scipy_on_atoms_that_depend_on_each_other(seed):
    rng = np.random.default_rng(seed)
    atoms, samples = rng.random((9, 6)) @ rng.random((6, 40)), rng.normal(1, 1, (50, 40))
    found = solve_nonneg(atoms @ atoms.T, samples @ atoms.T, rng.normal(size=(50, 9)))
    assert found.min() >= 0
    expected = np.array([nnls(atoms.T, sample)[0] for sample in samples])
    np.testing.assert_allclose(found @ atoms, expected @ atoms, atol=1e-6)
