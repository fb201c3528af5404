"""Atoms that are outer products are the planted ones."""

import numpy as np
import pytest
from planted import plant_tensor, relative_error
from scipy.optimize import linear_sum_assignment

from ormf.learner.choosing import start_learner
from ormf.learner.constraints.outer import factors_of, products
from ormf.settings import LearnerSettings


def flat(values):
    return values.reshape(len(values), -1)


def learned(data, first=1024, **settings):
    learner = start_learner(LearnerSettings(tensor=data.shape[1:], **settings), flat(data)[:first])
    for start in range(first, len(data), 100):
        learner = learner.step(flat(data)[start : start + 100])
    return learner.encoder


def fit_error(encoder, data, clean):
    return relative_error(encoder.codes(flat(data)) @ encoder.dictionary, flat(clean))


def least_cosine(atoms, truth):
    cosines = np.abs(truth @ atoms.T) / np.linalg.norm(truth, axis=1, keepdims=True)
    return cosines[linear_sum_assignment(cosines, maximize=True)].min()


@pytest.mark.parametrize(
    ("shape", "rank", "kind"),
    [
        ((60, 20, 15), 4, {}),
        ((60, 20, 15), 3, {"noise": 0}),
        ((60, 20, 15), 3, {"outliers": 0.2}),
        ((60, 20, 15), 3, {"outliers": 0.05, "gaps": 0.5}),
        ((3, 40, 30), 5, {"outliers": 0.05}),
        ((40, 8, 7, 6), 3, {"outliers": 0.05}),
    ],
    ids=str,
)
@pytest.mark.parametrize("nonneg", [False, True])
def test_the_terms_and_their_number_are_found(shape, rank, kind, nonneg):
    truth = plant_tensor(shape, rank, nonneg=nonneg, **kind)
    encoder = learned(truth.data, nonneg=nonneg)
    assert encoder.rank == rank
    assert least_cosine(encoder.dictionary, truth.atoms) > 0.999
    assert fit_error(encoder, truth.data, truth.clean) < 0.005
    assert np.mean((encoder(flat(truth.data)).outliers != 0) != flat(truth.is_outlier)) < 0.005
    assert not nonneg or min(encoder.dictionary.min(), encoder.codes(flat(truth.data)).min()) >= 0


def test_a_grid_of_the_features_is_enough_to_start_from(monkeypatch):
    monkeypatch.setattr("ormf.learner.rank.start.WHOLE", 2**13)
    truth = plant_tensor((30, 50, 35), 3, outliers=0.05)
    encoder = learned(truth.data)
    assert encoder.rank == 3
    assert fit_error(encoder, truth.data, truth.clean) < 0.005


def test_features_that_were_never_observed_follow_from_the_factors():
    truth = plant_tensor((40, 20, 20), 3)
    truth.data[:, np.arange(20), np.arange(20)] = np.nan
    assert fit_error(learned(truth.data), truth.data, truth.clean) < 0.005


def test_a_large_offset_is_one_more_term():
    truth = plant_tensor((60, 20, 15), 2)
    encoder = learned(truth.data + 1000.0)
    low_rank = encoder.codes(flat(truth.data + 1000.0)) @ encoder.dictionary
    assert encoder.rank == 3
    assert relative_error(low_rank - 1000, flat(truth.clean)) < 0.005


@pytest.mark.parametrize("nonneg", [False, True])
def test_a_term_and_a_row_of_features_that_come_later_are_learned(nonneg):
    early, late = (
        plant_tensor((600, 14, 12), 2, nonneg=nonneg),
        plant_tensor((600, 14, 12), 1, nonneg=nonneg, seed=1),
    )
    extra = late.clean * (np.arange(600) >= 400)[:, None, None]
    data = early.data + extra
    data[:200, 3] = np.nan
    encoder = learned(data, first=100, nonneg=nonneg)
    assert encoder.rank == 3
    assert least_cosine(encoder.dictionary, np.vstack([early.atoms, late.atoms])) > 0.999
    assert fit_error(encoder, data, early.clean + extra) < 0.01


def test_a_faint_ridge_that_is_no_outer_product_gets_no_atoms_unless_a_rank_is_given():
    truth = plant_tensor((12, 30, 30), 2, noise=0.002, nonneg=True)
    data = truth.data + np.linspace(0.02, 0.04, 12)[:, None, None] * np.exp(
        -(np.subtract.outer(*[np.arange(30)] * 2) ** 2) / 18
    )
    assert learned(data).rank == 2
    assert learned(data, rank=4).model.rank == 4


@pytest.mark.parametrize("nonneg", [False, True])
@pytest.mark.parametrize(
    "data", [np.zeros((9, 4, 5)), np.full((70, 4, 5), 3.0), np.ones((1, 2, 2))], ids=np.shape
)
def test_degenerate_input_is_rebuilt(data, nonneg):
    encoder = learned(data, nonneg=nonneg)
    np.testing.assert_allclose(encoder.codes(flat(data)) @ encoder.dictionary, flat(data), atol=1e-3)


def test_factors_come_back_from_their_products():
    rng = np.random.default_rng(0)
    atoms = products([rng.normal(size=(size, 3)) * [1, 0, 5] for size in (4, 1, 6, 3)])
    factors = factors_of(atoms, (4, 1, 6, 3))
    np.testing.assert_allclose(np.einsum("ak,bk,ck,dk->kabcd", *factors).reshape(3, -1), atoms)


def test_what_only_single_entries_could_predict_gets_no_terms_where_whole_lines_are_missing():
    truth, rng = plant_tensor((30, 12, 40), 2), np.random.default_rng(1)
    data = truth.data + 0.2 * truth.clean.std() * rng.normal(size=(30, 12, 1))
    data[rng.random((30, 12)) < 0.15] = np.nan
    assert learned(data).rank <= 3
