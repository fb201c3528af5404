import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from planted import relative_error
from planted_counts import plant_counts
from scipy.optimize import linear_sum_assignment, minimize

from ormf import ORMF
from ormf.errors import OrmfError
from ormf.learner import state
from ormf.learner.backends import Cpu
from ormf.learner.choosing import start_learner, with_noise_for
from ormf.settings import LearnerSettings


def low_rank(model, data):
    return model.transform(data) @ model.components_


def worst_overlap(atoms, true):
    """The least mass that a true atom shares with the one that it is matched to."""
    shared = np.minimum(atoms[:, None], true).sum(axis=2)
    assert len(atoms) >= len(true)
    return shared[linear_sum_assignment(shared, maximize=True)].min()


@pytest.mark.parametrize(
    ("case", "most_error"),
    [
        ({}, 0.2),
        ({"bursts": 0.02}, 0.2),
        ({"dispersion": 4, "depth": 150}, 0.22),
        ({"gaps": 0.3}, 0.25),
        ({"spread": 1.5}, 0.08),
        ({"depth": 3000, "evenness": 2, "bursts": 0.02}, 0.04),
    ],
)
def test_counts_are_recognised_and_their_rank_atoms_and_total_found(case, most_error):
    truth = plant_counts(1500, 200, 4, **case)
    model = ORMF().fit(truth.data)
    codes, outliers = model.decompose(truth.data)
    assert (model.noise_model_, model.n_components_) == ("poisson", 4)
    assert relative_error(codes @ model.components_, truth.clean) < most_error
    assert worst_overlap(model.components_, truth.atoms) > 0.88
    assert codes.sum() == pytest.approx(truth.clean.sum(), rel=0.02)
    assert codes.min() >= 0
    assert np.mean((outliers != 0) != truth.is_outlier) < 2e-4


def test_a_few_counts_in_each_sample_borrow_from_the_others_but_a_sample_of_another_depth_does_not():
    truth = plant_counts(1500, 200, 3, depth=12, spread=0)
    model = ORMF().fit(truth.data.astype(np.uint8))
    assert model.n_components_ == 3
    assert relative_error(low_rank(model, truth.data), truth.clean) < 0.3
    others = np.stack([truth.data[:50].sum(axis=0), np.zeros(200)])
    np.testing.assert_allclose(model.transform(others).sum(axis=1), others.sum(axis=1), rtol=1e-3)


def test_codes_are_the_most_likely_ones_under_the_negative_binomial():
    truth = plant_counts(400, 60, 3, depth=3000, evenness=2, dispersion=5)
    model = ORMF(3, noise="poisson").fit(truth.data)
    dispersion = model._learner.model.dispersion
    assert np.median(dispersion) == pytest.approx(5, rel=0.15)
    for sample, codes in zip(truth.data[:5], model.transform(truth.data[:5]), strict=True):

        def cost(logs, sample=sample):
            shape = np.exp(logs) @ model.components_ / (dispersion - 1)
            return -scipy.stats.nbinom.logpmf(sample, shape, 1 / dispersion).sum()

        assert cost(np.log(codes)) < minimize(cost, np.log(codes + 10), method="Nelder-Mead").fun + 0.5


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array])
def test_sparse_input_gives_what_dense_input_does(form):
    data = plant_counts(600, 200, 3, bursts=0.002, gaps=0.01).data
    codes, outliers = ORMF().fit(data).decompose(data)
    sparse_codes, sparse_outliers = ORMF().fit(form(data)).decompose(form(data))
    np.testing.assert_array_equal(sparse_codes, codes)
    np.testing.assert_array_equal(sparse_outliers.toarray(), outliers)


def test_repeated_entries_add_up_and_the_input_is_left_as_it_is():
    whole = scipy.sparse.csr_array(plant_counts(300, 100, 3).data)
    halves = np.c_[whole.data // 2, whole.data - whole.data // 2].ravel()
    split = scipy.sparse.csr_array((halves.copy(), whole.indices.repeat(2), 2 * whole.indptr), whole.shape)
    np.testing.assert_array_equal(ORMF(3).fit_transform(split), ORMF(3).fit_transform(whole))
    np.testing.assert_array_equal(split.data, halves)


def test_a_matrix_that_could_never_be_dense_is_learned():
    rng, (n_samples, n_features) = np.random.default_rng(0), (70_000, 300_000)
    kinds = rng.integers(2, size=n_samples)
    words = (rng.zipf(1.5, (n_samples, 8)) % (n_features // 2) * 2 + kinds[:, None]).ravel()
    data = scipy.sparse.csr_array(
        (np.ones(words.size), (np.arange(n_samples).repeat(8), words)), (n_samples, n_features)
    )
    model = ORMF(2).fit(data)
    codes, outliers = model.decompose(data)
    assert abs(np.corrcoef(codes.argmax(axis=1), kinds)[0, 1]) > 0.999
    assert outliers.nnz < data.nnz / 100


def test_sparse_input_with_signs_has_gaussian_noise():
    rng = np.random.default_rng(0)
    data = (rng.normal(size=(400, 3)) @ rng.normal(size=(3, 40))) * (rng.random((400, 1)) < 0.4)
    model = ORMF(3).fit(scipy.sparse.csr_array(data))
    assert model.noise_model_ == "gaussian"
    assert relative_error(low_rank(model, scipy.sparse.csr_array(data)), data) < 1e-3


@pytest.mark.parametrize("scale", [1e-6, 0.37, 1e6 / 3])
def test_scaled_counts_give_the_same_atoms(scale):
    truth = plant_counts(1000, 200, 3, bursts=0.002)
    model = ORMF().fit(scipy.sparse.csr_array(truth.data * scale))
    assert model.n_components_ == 3
    assert relative_error(low_rank(model, truth.data * scale) / scale, truth.clean) < 0.2


def not_counts():
    rng = np.random.default_rng(0)
    smooth = rng.dirichlet(np.ones(3), 600) @ rng.random((3, 80))
    yield "pixels", np.clip(200 * smooth + rng.normal(0, 10, smooth.shape), 0, 255).astype(np.uint8)
    yield "dark pixels", np.clip(20 * smooth + rng.normal(0, 3, smooth.shape), 0, 255).astype(np.uint8)
    yield "strokes on black", np.clip(900 * (smooth - 0.6), 0, 255).astype(np.uint8)
    yield "sensors", np.round(1000 + 50 * smooth + rng.normal(0, 1, smooth.shape))
    yield "ratings", np.clip(np.round(1 + 5 * smooth + rng.normal(0, 0.7, smooth.shape)), 1, 5)
    yield "flags", (rng.random(smooth.shape) < smooth / 4) * 1.0
    yield "rain", np.round(rng.exponential(5, smooth.shape) * (rng.random(smooth.shape) < smooth / 2), 1)
    yield "one-hot and ages", np.c_[rng.poisson(smooth / 4), rng.integers(40, 50, (600, 2))]
    yield "passengers", rng.negative_binomial(20, 1 / (1 + 15 * smooth))


@pytest.mark.parametrize(
    ("name", "data"), list(not_counts()), ids=lambda each: each if isinstance(each, str) else ""
)
def test_other_whole_numbers_keep_gaussian_noise(name, data):
    assert with_noise_for(LearnerSettings(), data).noise == "gaussian"


@pytest.mark.parametrize("depth", [60, 3000])
def test_a_new_kind_of_sample_gets_an_atom_and_more_of_the_same_do_not(depth):
    truth = plant_counts(6000, 200, 4, depth=depth, mixing=0.02, bursts=0.001)
    is_old = truth.codes[:, 3] < 1e-3 * truth.codes.sum(axis=1)
    learner = start_learner(LearnerSettings(noise="poisson"), truth.data[is_old][:1000])
    for batch in np.array_split(truth.data[is_old][1000:], 4):
        learner = learner.step(batch)
    assert learner.model.rank == 3
    for batch in np.array_split(truth.data[:2000], 4):
        learner = learner.step(batch)
    assert learner.model.rank == 4
    assert worst_overlap(learner.encoder.dictionary, truth.atoms) > 0.88


def test_small_pieces_end_as_well_as_all_at_once():
    truth, model = plant_counts(1500, 200, 4), ORMF()
    for piece in np.array_split(truth.data, 50):
        model.partial_fit(scipy.sparse.csr_array(piece))
    assert relative_error(low_rank(model, truth.data), truth.clean) < 0.2


def test_a_half_life_follows_counts_that_change():
    before, after = (plant_counts(3000, 100, 2, seed=seed) for seed in (0, 1))
    model = ORMF(2, half_life=200).fit(before.data).partial_fit(after.data)
    assert worst_overlap(model.components_, after.atoms) > 0.85


def test_new_features_are_learned():
    truth = plant_counts(3000, 120, 3, depth=600, evenness=0.5)
    learner = start_learner(LearnerSettings(3, noise="poisson"), truth.data[:1000, :100]).with_features(20)
    assert np.isnan(learner.encoder.noise[100:]).all()
    encoder = learner.step(truth.data[1000:2000]).step(truth.data[2000:]).encoder
    fit = encoder.codes(truth.data) @ encoder.dictionary
    assert relative_error(fit[:, 100:], truth.clean[:, 100:]) < 0.1


def test_digests_add_and_the_state_keeps_the_noise_model():
    data = plant_counts(1200, 100, 3).data
    learner = start_learner(LearnerSettings(), data[:400])
    halves = learner.advance(learner.digest(data[400:700]) + learner.digest(data[700:]))
    np.testing.assert_allclose(halves.model.atoms, learner.step(data[400:]).model.atoms, rtol=1e-4, atol=1e-9)
    loaded = state.from_arrays(LearnerSettings(), Cpu, state.to_arrays(learner))
    np.testing.assert_array_equal(loaded.step(data[400:]).model.atoms, learner.step(data[400:]).model.atoms)
    with pytest.raises(OrmfError, match="has poisson noise"):
        state.from_arrays(LearnerSettings(noise="gaussian"), Cpu, state.to_arrays(learner))


def test_a_negative_mark_is_an_outlier_and_a_strange_sample_scores_high():
    truth = plant_counts(800, 100, 3, depth=100)
    model, data = ORMF().fit(truth.data), truth.data[:100].copy()
    data[0, 5], data[1, 5], data[2, 5], data[3] = -999, np.inf, 1e30, data[3, ::-1]
    encoding = model._learner.encoder(data)
    assert encoding.outliers[:3, 5] == pytest.approx([-999, 0, 1e30], rel=0.05)
    np.testing.assert_allclose(encoding.codes[:3].sum(axis=1), truth.data[:3].sum(axis=1), rtol=0.2)
    assert encoding.score[3] > 2 > encoding.score[4:].max()
    regular = np.isfinite(data) & (encoding.outliers == 0)
    squares = np.sum((data - encoding.codes @ model.components_)[regular] ** 2)
    assert encoding.totals.residual == pytest.approx(squares, rel=1e-3)
    assert (encoding.totals.observed, encoding.totals.infinite) == (data.size - 1, 1)


@pytest.mark.parametrize("rank", [None, 3])
@pytest.mark.parametrize(
    "data", [np.zeros((30, 20)), np.ones((1, 20)), np.ones((30, 1)), np.eye(20), [[2, np.nan]] * 4]
)
def test_counts_with_nothing_to_find_keep_their_total(data, rank):
    codes = ORMF(rank, noise="poisson").fit_transform(data)
    assert codes.sum() == pytest.approx(np.nansum(data), rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "normal"}, "auto, gaussian or poisson"),
        ({"noise": "poisson", "sparsity": 1}, "cannot be combined"),
        ({"noise": "poisson"}, "not counts"),
    ],
)
def test_what_poisson_noise_cannot_take_is_refused(options, message):
    with pytest.raises(OrmfError, match=message):
        ORMF(**options).fit(np.random.default_rng(0).normal(size=(50, 20)))


def test_deep_samples_that_stray_from_their_mixtures_are_counts_and_no_outliers():
    truth, rng = plant_counts(600, 60, 3, depth=2000, spread=2, evenness=0.5), np.random.default_rng(1)
    depths = truth.clean.sum(axis=1, keepdims=True)
    data = rng.poisson(rng.gamma(1000 * truth.clean / depths) * depths / 1000)
    model = ORMF(nonneg=True).fit(data)
    assert (model.noise_model_, model.n_components_) == ("poisson", 3)
    assert 500 < model._learner.model.concentration < 2000
    assert np.abs(model.decompose(data)[1]).sum() < 0.002 * data.sum()


def test_a_feature_that_far_outnumbers_the_others_is_learned():
    truth = plant_counts(300, 400, 2, depth=400, evenness=1)
    data = np.c_[truth.data, np.random.default_rng(1).poisson(truth.clean.sum(axis=1) / 2)]
    assert np.mean(ORMF(2, noise="poisson").fit(data).decompose(data)[1][:, -1] != 0) < 0.02


def test_the_atoms_of_counts_are_the_purest_samples_and_not_beyond_them():
    rng = np.random.default_rng(0)
    atoms = rng.dirichlet(np.full(100, 3), 3)
    shares = np.vstack([np.eye(3).repeat(100, axis=0), rng.dirichlet(np.ones(3), 200)])
    data = rng.poisson(1000 * shares @ atoms)
    assert worst_overlap(ORMF(3, noise="poisson").fit(data).components_, atoms) > 0.97


def test_faint_directions_without_end_get_no_atoms():
    truth, rng = plant_counts(600, 1500, 3, depth=4000, evenness=2), np.random.default_rng(1)
    faint = rng.normal(size=(600, 8)) @ rng.normal(size=(8, 1500)) * 0.05
    assert ORMF(noise="poisson").fit(rng.poisson(truth.clean * np.exp(faint))).n_components_ == 3


def test_a_gap_where_an_atom_has_nearly_all_of_its_mass_is_filled_in_proportion():
    truth, rng = plant_counts(400, 30, 1, depth=50, evenness=1), np.random.default_rng(1)
    data = np.c_[truth.data, rng.poisson(rng.uniform(0, 100, 400))].astype(float)
    model = ORMF(2, noise="poisson").fit(data)
    data[:, -1] = np.nan
    assert low_rank(model, data)[:, -1].max() < 400


@pytest.mark.parametrize(("middle", "swing"), [(9, 10), (20, 2)], ids=["with frost", "steady"])
def test_a_temperature_among_counts_is_not_taken_for_one(middle, swing):
    truth = plant_counts(800, 60, 3, depth=120)
    degrees = np.round(
        middle + swing * np.sin(np.arange(800) / 20) + np.random.default_rng(1).normal(size=800)
    )
    model = ORMF().fit(data := np.c_[truth.data, degrees])
    assert model.noise_model_ == "gaussian"
    assert not model.decompose(data)[1][:, -1].any()


def test_parts_that_always_come_together_get_an_atom_each():
    """Every sample has much of six parts. A tenth also have a pair, in shares that vary."""
    truth, rng = plant_counts(1500, 96, 6, depth=3000, evenness=0.5, mixing=1), np.random.default_rng(1)
    pair = rng.dirichlet(np.full(96, 0.1), 2)
    codes = rng.dirichlet([5, 5], 1500) * 700 * (rng.random((1500, 1)) < 0.1)
    model = ORMF(noise="poisson").fit(data := rng.poisson(clean := truth.clean + codes @ pair))
    assert model.n_components_ in (8, 9)
    assert relative_error(low_rank(model, data), clean) < 0.043
    assert model._learner.model.concentration == np.inf
