"""The learner as a scikit-learn estimator, for an array in memory or on disk, or one that arrives in pieces."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, OutlierMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from ormf.batches import stacked, values_per_sample
from ormf.errors import OrmfError
from ormf.kernels.threads import serial_blas
from ormf.learner import stream
from ormf.learner.basis import matrix_root
from ormf.learner.choosing import find_backend, likelihood_for, with_noise_for
from ormf.learner.encoding import Encoder
from ormf.learner.online import Learner
from ormf.learner.sizes import glance_size, minibatch_size, pilot_rows, pilot_size
from ormf.settings import LearnerSettings

_CHANGEABLE = ("half_life", "seed")  # the other settings shape the model that `partial_fit` goes on from


@dataclass(frozen=True)
class _OnDisk:
    """An array whose rows are read, and checked, only when they are asked for."""

    array: Any
    check: Callable[[Any], Any]

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape[0], self.array.shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> Any:
        return self.check(np.asanyarray(self.array[rows]))


@dataclass(frozen=True)
class _Reader:
    array: Any

    def read(self, start: int, stop: int) -> Any:
        return self.array[start:stop]

    def read_rows(self, rows: np.ndarray) -> Any:
        return self.array[rows]


class ORMF(ClassNamePrefixFeaturesOutMixin, OutlierMixin, TransformerMixin, BaseEstimator):
    """Online robust matrix factorization: X ≈ codes @ components_ + outliers.

    NaN, infinite and masked entries are gaps: they are left out, and filled in by the low-rank part. A memmap, or a
    dask, zarr or HDF5 array, is read a minibatch at a time.

    Parameters
    ----------
    n_components : the rank. By default it is chosen from the data.
    noise : "gaussian"; "poisson", for counts, under which sparse X stays sparse; or "auto", to choose from the data.
    nonneg : keep atoms and codes non-negative.
    sparsity : the L1 penalty on codes, in noise levels. By default none, unless atoms outnumber features.
    exact : (λ1, λ2), to run the published algorithm with these penalties.
    half_life : the number of samples after which a sample counts half. By default nothing is forgotten.
    contamination : the share of the samples that `predict` is to call outliers; or "auto", for those whose scores
        lie far above the rest, and at least one in a thousand.
    batch_size : samples in a minibatch.
    max_iter : passes that `fit` makes over the data.
    random_state : the seed.
    device : "cpu" or "cuda".

    Attributes
    ----------
    components_ : the dictionary, with an atom in each row.
    n_components_ : its rank.
    noise_model_ : "gaussian" or "poisson".
    explained_variance_ratio_ : the share of the variance, outliers aside, along each principal axis of the low-rank
        part, the largest first. The axes span the atoms, and are not in their order.
    offset_ : the value of `score_samples` below which a sample is an outlier.
    noise_ : each feature's noise level.
    rank_evidence_ : singular values of the first samples, scaled so that noise alone reaches 1.
    history_ : the loss, outlier share and dictionary change of each step of the last call.
    """

    _learner: Learner
    _encoder: Encoder

    def __init__(
        self,
        n_components: int | None = None,
        *,
        noise: str = "auto",
        nonneg: bool = False,
        sparsity: float | None = None,
        exact: tuple[float, float] | None = None,
        half_life: float | None = None,
        contamination: float | str = "auto",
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
        self.contamination = contamination
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn a dictionary from the samples in the rows of X."""
        if not (isinstance(self.max_iter, Integral) and self.max_iter >= 1):
            raise OrmfError(f"max_iter must be a whole number of passes from 1, not {self.max_iter!r}.")
        self._learn(self._validate(X, reset=True), None, self.max_iter)
        if not self._learner.is_young:
            self._learner = self._learner.without_samples()
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Go on learning with more samples. The rank grows if they bring something new.

        Since the last call, `set_params` may have changed any parameter but `n_components`, `noise`, `nonneg`,
        `sparsity` and `exact`."""
        learner = self._with_present_settings(self._learner) if hasattr(self, "_learner") else None
        self._learn(self._validate(X, reset=learner is None), learner, passes=1)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The codes of X."""
        return np.vstack(self._each_batch(lambda batch: self._encoder.codes(batch), X))

    def decompose(self, X: Any) -> tuple[np.ndarray, Any]:
        """The codes and the outliers of X. An outlier is the whole residual; other entries are zero.

        The outliers of a sparse X are a sparse array."""
        parts = self._each_batch(lambda batch: self._encoder(batch), X)
        return stacked([each.codes for each in parts]), stacked([each.outliers for each in parts])

    def score_samples(self, X: Any) -> np.ndarray:
        """Minus each sample's outlier score: about −1 for an ordinary one, and lower for a less probable one."""
        return -np.concatenate(self._each_batch(lambda batch: self._encoder(batch).score, X), dtype=float)

    def decision_function(self, X: Any) -> np.ndarray:
        """Negative for an outlier."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """−1 for a sample that is an outlier, and 1 for any other."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def _each_batch(self, function: Callable[[Any], Any], X: Any) -> list[Any]:
        check_is_fitted(self)
        X = self._validate(X, reset=False)
        with serial_blas():
            if not isinstance(X, _OnDisk):
                return [function(X)]
            size = self.batch_size or minibatch_size(self._learner.settings, X.shape[1])
            return [function(X[rows]) for rows in gen_batches(X.shape[0], size)]

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The low-rank part that these codes stand for."""
        check_is_fitted(self)
        return np.where(np.isnan(self.noise_), np.nan, check_array(X) @ self.components_)

    def _validate(self, X: Any, reset: bool) -> Any:
        is_on_disk = isinstance(X, np.memmap) or (hasattr(X, "chunks") and not isinstance(X, np.ndarray))
        if is_on_disk and len(X.shape) == 2:
            if not isinstance(X.shape[0], int):
                raise OrmfError("The array's length is unknown; call its compute_chunk_sizes() first.")
            self._checked(np.asanyarray(X[:1]), reset)
            return _OnDisk(X, lambda rows: self._checked(rows, reset=False))
        return self._checked(X, reset)

    def _checked(self, X: Any, reset: bool) -> Any:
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

    def _with_present_settings(self, learner: Learner) -> Learner:
        old, given = learner.settings, self._settings()
        given = replace(given, noise=old.noise if given.noise == "auto" else given.noise, tensor=old.tensor)
        if changed := [
            name for name in vars(old) if name not in _CHANGEABLE and vars(old)[name] != vars(given)[name]
        ]:
            name = changed[0].replace("rank", "n_components")
            raise OrmfError(
                f"{name} has changed since the model was started; set it back, or call fit to start over."
            )
        likelihood = likelihood_for(given, learner.n_features, find_backend(self.device))
        return replace(learner, settings=given, likelihood=likelihood)

    def _course(self, X: Any, settings: LearnerSettings) -> stream.Course:
        (n_samples, n_features), nonzeros = X.shape, 0
        if settings.noise == "auto" or likelihood_for(settings, n_features).keeps_sparse:
            some = X[pilot_rows(n_samples, glance_size(n_features, issparse(X)), settings.seed)]
            settings = with_noise_for(settings, some)
            nonzeros = values_per_sample(some) if likelihood_for(settings, n_features).keeps_sparse else 0
        batch = self.batch_size or minibatch_size(settings, n_features, nonzeros)
        pilot = pilot_size(settings, n_features, nonzeros)
        return stream.Course(settings, batch, pilot, backend=find_backend(self.device))

    def _learn(self, X: Any, learner: Learner | None, passes: int) -> None:
        share, curves = self.contamination, []
        if share != "auto" and (isinstance(share, str) or not 0 < share <= 0.5):
            raise OrmfError(f'The contamination must be "auto", or above 0 and at most 0.5, not {share!r}.')
        settings = learner.settings if learner else self._settings()
        if learner is None:
            settings.check_size(*X.shape)
        steps = stream.Steps(self._course(X, settings), stream.InProcess(_Reader(X)))
        progress = (
            stream.Progress(learner, calibration=self._encoder.calibration) if learner else stream.Progress()
        )
        with serial_blas():
            for number in range(passes):
                # Another pass goes on with the segment, so that a young learner does not start again.
                progress = replace(progress, encoder=None, segment_start=0 if number else None)
                for _, progress in stream.learn(steps, progress, 0, X.shape[0]):  # noqa: B020
                    assert progress.learner is not None
                    curves.append(progress.learner.curves)
            assert progress.learner and progress.encoder
            self._adopt(progress.learner, progress.encoder)
            if share != "auto":
                scores = self._encoder(X[steps.course.drawn(0, X.shape[0], steps.course.pilot)]).score
                self.offset_ = -float(np.quantile(scores.astype(float), 1 - float(share)))
        self.history_ = dict(zip(("loss", "outlier_share", "change"), np.transpose(curves), strict=True))
        self.n_iter_ = passes

    def _adopt(self, learner: Learner, encoder: Encoder) -> None:
        self._learner, self._encoder, model = learner, encoder, encoder.model
        self.components_, self.noise_, self.rank_evidence_ = (
            encoder.dictionary,
            encoder.noise,
            learner.evidence,
        )
        self.n_components_ = self._n_features_out = encoder.rank
        self.noise_model_, self.offset_ = learner.settings.noise, -encoder.calibration.limit
        varying = matrix_root(model.covariance) @ (model.atoms * model.known)
        variances = np.maximum(np.linalg.eigvalsh(varying @ varying.T)[::-1], 0)
        total = variances.sum() + np.nansum(self.noise_.astype(float) ** 2)
        self.explained_variance_ratio_ = np.pad(variances / (total or 1), (0, encoder.rank - model.rank))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
