"""Step 3: the model that the summaries call for."""

from __future__ import annotations

from dataclasses import replace

from ormf.learner.constraints import Constraint
from ormf.learner.model import Model
from ormf.learner.noise import noise_levels
from ormf.learner.summaries import OwnGrams, Summaries


def update(
    model: Model, summaries: Summaries, constraint: Constraint, own: OwnGrams | None = None
) -> tuple[Model, Summaries]:
    """Return the new model, and the summaries as they are under its atoms."""
    if not summaries.weight.any():
        return model, summaries
    fitted = constraint.fit_atoms(model, summaries, own)
    changed = replace(
        model,
        atoms=fitted.atoms,
        noise=noise_levels(model, summaries, fitted.parameters) if model.loss.learns_noise else model.noise,
        mean=summaries.mean,
        covariance=summaries.scatter / summaries.count,
        posterior_covariance=fitted.posterior_covariance,
        atom_covariance=fitted.atom_covariance,
        rejected_share=summaries.rejected_share,
    )
    return changed, summaries.moved(fitted.atoms - model.atoms, constraint.mean_weight(summaries))
