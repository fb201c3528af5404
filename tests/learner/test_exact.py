"""The published algorithm, against solvers and formulas that share no code with it."""

import numpy as np
import pytest
from sklearn.linear_model import Lasso

from ormf.learner.choosing import start_learner
from ormf.learner.coder import code
from ormf.settings import LearnerSettings

L1, L2 = 0.2, 0.6


def soft(values, threshold):
    return np.sign(values) * np.maximum(np.abs(values) - threshold, 0)


def losses(batch, codes, atoms, outliers=None):
    residual = batch - codes @ atoms
    outliers = soft(residual, L2 / 2) if outliers is None else outliers
    return ((residual - outliers) ** 2).sum(1) + L1 * np.abs(codes).sum(1) + L2 * np.abs(outliers).sum(1)


def started(batch, rank, nonneg=False):
    return start_learner(LearnerSettings(rank, nonneg, exact=(L1, L2)), batch)


def contaminated(rng, n, atoms):
    clean = rng.random((n, len(atoms))) @ atoms
    spikes = (rng.random(clean.shape) < 0.1) * rng.normal(0, 4, clean.shape)
    return (clean + rng.normal(0, 0.05, clean.shape) + spikes).astype(np.float32)


@pytest.mark.parametrize("nonneg", [False, True])
@pytest.mark.parametrize("rank", [3, 40])
def test_coding_is_the_lasso_over_atoms_and_a_scaled_identity(nonneg, rank):
    rng = np.random.default_rng(1)
    batch = contaminated(rng, 50, rng.random((3, 30)))
    learner = started(batch, rank, nonneg)
    atoms, beta, identity = learner.encoder.dictionary.astype(float), L1 / L2, np.eye(30)
    # Outliers have either sign even where codes do not.
    design = np.vstack([atoms, beta * identity, -beta * identity] if nonneg else [atoms, beta * identity]).T
    lasso = Lasso(L1 / 60, fit_intercept=False, positive=nonneg, tol=1e-10, max_iter=200_000)
    expected = lasso.fit(design, batch[:8].T.astype(float)).coef_[:, :rank]
    codes = code(learner.model, batch[:8]).codes
    np.testing.assert_allclose(losses(batch[:8], codes, atoms), losses(batch[:8], expected, atoms), rtol=1e-4)
    np.testing.assert_allclose(codes @ atoms, expected @ atoms, atol=0.02)


@pytest.mark.parametrize("nonneg", [False, True])
def test_updates_are_block_coordinate_descent_on_the_summaries(nonneg):
    rng = np.random.default_rng(2)
    truth = rng.random((3, 20))
    learner = started(contaminated(rng, 20, truth), 3, nonneg)
    atoms, a, b = learner.encoder.dictionary.astype(float), 0, 0
    for t in range(1, 6):
        batch = contaminated(rng, 20, truth)
        codes, learner = code(learner.model, batch).codes, learner.step(batch)
        a += (codes.T @ codes - a) / t
        b += (codes.T @ (batch - soft(batch - codes @ atoms, L2 / 2)) - b) / t
        for k in [0, 1, 2] * 3:
            atom = atoms[k] + (b[k] - a[k] @ atoms) / a[k, k]
            atom = atom.clip(0) if nonneg else atom
            atoms[k] = atom / max(np.linalg.norm(atom), 1)
        np.testing.assert_allclose(learner.encoder.dictionary, atoms, atol=1e-4)


def test_the_surrogate_closes_on_the_empirical_loss_for_a_hidden_markov_stream():
    rng = np.random.default_rng(3)
    by_state, state = rng.random((3, 2, 15)), 0
    learner = started(contaminated(rng, 10, by_state[0]), 4)
    batches, old_codes, old_outliers, gaps, gradients = [], [], [], [], []
    for t in range(1, 301):
        state = rng.choice(3, p=np.roll([0.7, 0.2, 0.1], state))
        batch, before = contaminated(rng, 10, by_state[state]), learner.encoder.dictionary
        codes, learner = code(learner.model, batch).codes, learner.step(batch)
        (
            batches.append(batch),
            old_codes.append(codes),
            old_outliers.append(soft(batch - codes @ before, L2 / 2)),
        )
        if t in (30, 100, 300):
            data, atoms = np.vstack(batches), learner.encoder.dictionary.astype(float)
            best = code(learner.model, data).codes
            surrogate = losses(data, np.vstack(old_codes), atoms, np.vstack(old_outliers)).mean()
            gaps.append(surrogate - losses(data, best, atoms).mean())
            stepped = atoms + 0.01 * best.T @ (data - best @ atoms).clip(-L2 / 2, L2 / 2) / len(data)
            stepped /= np.maximum(np.linalg.norm(stepped, axis=1, keepdims=True), 1)
            gradients.append(np.linalg.norm(stepped - atoms))
    assert gaps[0] > gaps[1] > gaps[2] > 0
    assert gaps[2] < gaps[0] / 2
    assert gradients[2] < gradients[0] / 2
