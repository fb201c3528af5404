"""The learner as a scikit-learn estimator, for data that fits in memory or arrives in pieces."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from ormf.device import find_device
from ormf.kernels.threads import serial_blas
from ormf.learner import Learner
from ormf.settings import LearnerSettings
from ormf.start import minibatch_size, pilot_rows, pilot_size


class ORMF(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Online robust matrix factorization: X ≈ codes @ components_ + outliers.

    NaN, infinite and masked entries are gaps: they are left out, and filled in by the low-rank part.

    Parameters
    ----------
    n_components : the rank. By default it is chosen from the data.
    nonneg : keep atoms and codes non-negative.
    sparsity : the L1 penalty on codes, in noise levels. By default none, unless atoms outnumber features.
    exact : (λ1, λ2), to run the published algorithm with these penalties.
    half_life : the number of samples after which a sample counts half. By default nothing is forgotten.
    batch_size : samples in a minibatch.
    max_iter : passes that `fit` makes over the data.
    random_state : the seed.
    device : "cpu" or "cuda".

    Attributes
    ----------
    components_ : the dictionary, with an atom in each row.
    n_components_ : its rank.
    noise_ : each feature's noise level.
    rank_evidence_ : singular values of the first samples, scaled so that noise alone reaches 1.
    history_ : the loss, outlier share and dictionary change of each minibatch of the last call.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        nonneg: bool = False,
        sparsity: float | None = None,
        exact: tuple[float, float] | None = None,
        half_life: float | None = None,
        batch_size: int | None = None,
        max_iter: int = 1,
        random_state: Any = 0,
        device: str = "cpu",
    ) -> None:
        self.n_components = n_components
        self.nonneg = nonneg
        self.sparsity = sparsity
        self.exact = exact
        self.half_life = half_life
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn a dictionary from the samples in the rows of X."""
        X = self._validate(X, reset=True)
        self._held: np.ndarray | None = None
        self._learn(X, restart=True, passes=self.max_iter)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Go on learning with more samples.

        A good start needs a few hundred samples. Until they have come, they are held, and the dictionary
        starts again each time that their number has doubled.
        """
        first = not hasattr(self, "components_")
        X = self._validate(X, reset=first)
        if first:
            self._held, self._restart_at = (None if self.exact else X[:0]), 0
        restart = first
        if self._held is not None:
            self._held = np.concatenate([self._held, X])
            enough = len(self._held) >= pilot_size(self._settings(0), X.shape[1])
            if enough or len(self._held) >= self._restart_at:
                X, restart, self._restart_at = self._held, True, 2 * len(self._held)
            if enough:
                self._held = None
        self._learn(X, restart, passes=1)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The codes of X."""
        check_is_fitted(self)
        X = self._validate(X, reset=False)
        with serial_blas():
            return np.vstack([self._learner.code(X[rows]).codes for rows in self._batches(X)]).astype(
                np.float32
            )

    def decompose(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The codes and the outliers of X. An outlier is the whole residual; other entries are zero."""
        check_is_fitted(self)
        X = self._validate(X, reset=False)
        codes, outliers = np.empty((len(X), self.n_components_), np.float32), np.empty(X.shape, np.float32)
        with serial_blas():
            for rows in self._batches(X):
                codes[rows] = self._learner.encode(X[rows]).codes
                outliers[rows] = self._learner.outliers
        return codes, outliers

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The low-rank part that these codes stand for."""
        check_is_fitted(self)
        return np.asarray(check_array(X) @ self.components_)

    def _settings(self, seed: int) -> LearnerSettings:
        return LearnerSettings(
            self.n_components, self.nonneg, self.sparsity, self.exact, self.half_life, seed
        )

    def _validate(self, X: Any, reset: bool) -> np.ndarray:
        if np.ma.isMaskedArray(X):
            X = np.ma.filled(X.astype(np.float32), np.nan)
        dtypes = [np.float32, np.uint8, np.uint16]
        return np.asarray(
            validate_data(self, X, reset=reset, dtype=dtypes, order="C", ensure_all_finite=False)
        )

    def _batches(self, X: np.ndarray) -> list[slice]:
        size = self.batch_size or minibatch_size(self._learner.settings, X.shape[1])
        return list(gen_batches(len(X), size))

    def _learn(self, X: np.ndarray, restart: bool, passes: int) -> None:
        with serial_blas():
            if restart:
                seed = self.random_state
                if not isinstance(seed, int):
                    seed = int(check_random_state(seed).randint(2**31))
                settings = self._settings(seed)
                self._learner = Learner(settings, X.shape[1], device=find_device(self.device))
                self._learner.start(X[pilot_rows(len(X), pilot_size(settings, X.shape[1]), seed)])
            learner, curves = self._learner, []
            for rows in self._batches(X) * passes:
                step = learner.step(X[rows])
                curves.append((step.loss, step.outlier_share, step.change))
            learner.freeze()
        learner.unload()
        self.components_, self.noise_, self.rank_evidence_ = (
            learner.dictionary,
            learner.noise,
            learner.strengths,
        )
        self.n_components_ = self._n_features_out = learner.rank
        self.history_ = dict(
            zip(("loss", "outlier_share", "change"), np.reshape(curves, (-1, 3)).T, strict=True)
        )
        self.n_iter_ = passes

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
