"""The learner as a scikit-learn estimator, for data that fits in memory or arrives in pieces."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from ormf.batches import values_per_sample
from ormf.device import find_device
from ormf.kernels.threads import serial_blas
from ormf.learner import Learner, start_learner, with_noise_for
from ormf.learner.counts.encoding import encode
from ormf.learner.sizes import glance_size, minibatch_size, pilot_rows, pilot_size
from ormf.settings import LearnerSettings


class ORMF(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Online robust matrix factorization: X ≈ codes @ components_ + outliers.

    NaN, infinite and masked entries are gaps: they are left out, and filled in by the low-rank part.

    Parameters
    ----------
    n_components : the rank. By default it is chosen from the data.
    noise : "gaussian"; "poisson", for counts, under which sparse X stays sparse; or "auto", to choose from the data.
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
    noise_model_ : "gaussian" or "poisson".
    noise_ : each feature's noise level.
    rank_evidence_ : singular values of the first samples, scaled so that noise alone reaches 1.
    history_ : the loss, outlier share and dictionary change of each minibatch of the last call.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        noise: str = "auto",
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
        self.noise = noise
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
        self._learn(self._validate(X, reset=True), None, self.max_iter)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Go on learning with more samples. The rank grows if they bring something new."""
        learner = getattr(self, "_learner", None)
        self._learn(self._validate(X, reset=learner is None), learner, passes=1)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The codes of X."""
        check_is_fitted(self)
        X = self._validate(X, reset=False)
        with serial_blas():
            encoder = self._learner.encoder
            return encode(encoder, X).codes if issparse(X) else encoder.codes(X)

    def decompose(self, X: Any) -> tuple[np.ndarray, Any]:
        """The codes and the outliers of X. An outlier is the whole residual; other entries are zero.

        The outliers of a sparse X are a sparse array."""
        check_is_fitted(self)
        X = self._validate(X, reset=False)
        with serial_blas():
            encoding = encode(self._learner.encoder, X)
        return encoding.codes, encoding.outliers

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The low-rank part that these codes stand for."""
        check_is_fitted(self)
        return np.where(np.isnan(self.noise_), np.nan, check_array(X) @ self.components_)

    def _validate(self, X: Any, reset: bool) -> Any:
        if np.ma.isMaskedArray(X):
            X = np.ma.filled(X.astype(np.result_type(X, np.float32)), np.nan)
        dtypes = [np.float64, np.float32, np.uint8, np.uint16]
        X = validate_data(
            self, X, reset=reset, accept_sparse="csr", dtype=dtypes, order="C", ensure_all_finite=False
        )
        return csr_array(X) if issparse(X) else np.asarray(X)

    def _settings(self) -> LearnerSettings:
        seed = self.random_state
        if not isinstance(seed, int):
            seed = int(check_random_state(seed).randint(2**31))
        return LearnerSettings(
            self.n_components, self.nonneg, self.sparsity, self.exact, self.half_life, seed, self.noise
        )

    def _learn(self, X: Any, learner: Learner | None, passes: int) -> None:
        settings = learner.settings if learner else self._settings()
        n_samples, n_features = X.shape
        if learner is None:
            settings.check_size(n_samples, n_features)
        nonzeros = 0
        if settings.noise != "gaussian":
            some = X[pilot_rows(n_samples, glance_size(n_features, issparse(X)), settings.seed)]
            settings = with_noise_for(settings, some)
            nonzeros = values_per_sample(some) if settings.noise == "poisson" else 0
        batches = list(
            gen_batches(n_samples, self.batch_size or minibatch_size(settings, n_features, nonzeros))
        )
        is_new, curves = np.ones(n_samples, bool), []
        with serial_blas():
            if learner is None or learner.wants_restart(n_samples):
                rows = pilot_rows(n_samples, pilot_size(settings, n_features, nonzeros), settings.seed)
                learner = (
                    learner.restarted(X[rows])
                    if learner
                    else start_learner(settings, X[rows], find_device(self.device))
                )
                is_new[rows] = not learner.counts_pilot
            for number, batch in enumerate(batches * passes):
                learner = learner.step(X[batch], is_new[batch] | (number >= len(batches)))
                curves.append(learner.curves)
        self._learner = learner.padded()
        encoder = self._learner.encoder
        self.components_, self.noise_, self.rank_evidence_ = (
            encoder.dictionary,
            encoder.noise,
            learner.evidence,
        )
        self.n_components_ = self._n_features_out = encoder.rank
        self.history_ = dict(zip(("loss", "outlier_share", "change"), np.transpose(curves), strict=True))
        self.n_iter_, self.noise_model_ = passes, settings.noise

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
