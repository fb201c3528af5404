"""The back end for a GPU. Each thread uploads a tile of samples while the device computes on the others."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, reduce
from operator import add
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from platformdirs import user_cache_dir
from scipy.sparse import csr_array

from ormf.batches import Range, batches, only_counts
from ormf.errors import OrmfError
from ormf.kernels import traced
from ormf.kernels.reference import unpack
from ormf.kernels.threads import map_pieces
from ormf.learner.backends import Cpu, Split
from ormf.learner.coding import nonneg_codes, row_weights
from ormf.learner.counts import em
from ormf.learner.evidence import Evidence
from ormf.learner.losses import CUTOFF
from ormf.learner.scoring import Scales
from ormf.learner.solvers import MOSTLY, OwnGram, floats
from ormf.learner.summaries import Summaries, from_sums

T = TypeVar("T")

PLATFORM = "cuda"
LEAST_ENTRIES = 2**22
"""A smaller batch is done sooner on the CPU than it could be sent and fetched."""
TILE_ENTRIES = 2**24
_LISTED_SHARE = 16  # one entry in so many may be an outlier before the whole tile is fetched
_SPARSEST = 16  # one entry in so many must be a count


@cache
def device() -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU's memory
    try:
        found = jax.devices(PLATFORM)[0]
    except RuntimeError:
        raise OrmfError(
            "JAX finds no CUDA GPU; check the NVIDIA driver and ormf's cuda12 or cuda13 extra, or use device cpu."
        ) from None
    if PLATFORM == "cuda" and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", user_cache_dir("ormf"))
    return found


@contextmanager
def _on_device() -> Iterator[None]:
    """These settings hold for the calling thread alone. Samples are centred in float64."""
    with jax.default_device(device()), jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


class _Coded(NamedTuple):
    values: Any
    rows: traced.Rows
    """These two stay on the device."""
    u: np.ndarray
    codes: np.ndarray


class GpuCountCoder(em.CountCoder):
    """Counts go to the device as dense tiles. Few or very sparse ones stay on the CPU, which visits no zero."""

    @cached_property
    def _model(self) -> Any:
        return jax.device_put(
            (floats(self.atoms), self.dispersion, self.worth, self.exposure, self.prior), device()
        )

    def each_block(self, batch: csr_array, finish: Callable[[csr_array, em.Coded], T]) -> list[T]:
        on_cpu, (n_samples, n_features) = super().each_block, batch.shape
        if batch.nnz < max(LEAST_ENTRIES, n_samples * n_features / _SPARSEST):
            return on_cpu(batch, finish)
        size = _tile_rows(8 * n_features)  # the host keeps several arrays for each count

        @_on_device()
        def work(rows: Range) -> list[T]:
            (units, counts), count = self.scaled(only_counts(block := batch[slice(*rows)])), len(range(*rows))
            tile, limits = np.zeros((size, n_features), np.float32), (em.SWEEPS, em.CODE_TOLERANCE, CUTOFF)
            counts.toarray(out=tile[:count])
            *found, listed = traced.code_counts(tile, self._model, limits, tile.size // _LISTED_SHARE)
            codes, sums, surprises, n_bursts = jax.device_get(found)
            if n_bursts > len(listed):
                return on_cpu(block, finish)
            deviances = self.deviances_from(codes, surprises)[:count]
            bursts = np.flatnonzero(counts.data)[np.asarray(listed)[:n_bursts]]
            return [finish(block, em.Coded(units, codes[:count], sums, deviances, bursts))]

        return [each for found in map_pieces(work, list(batches(0, n_samples, size))) for each in found]


class Gpu(Cpu):
    """Work that is too small for the device, or that needs the host's solvers in every sweep, stays on the CPU."""

    batch_factor, count_coder = 16, GpuCountCoder

    def _takes(self, batch: np.ndarray, evidence: Evidence | None) -> bool:
        return batch.size >= LEAST_ENTRIES and self.model.has_normal_codes and evidence is None

    @cached_property
    def _terms(self) -> traced.Terms:
        model, coder, solver = self.model, self.coder, self.coder.solver
        assert isinstance(solver, OwnGram)
        arrays = (
            coder.scaling.centre,
            model.noise,
            np.float32(coder.n_known),
            solver.basis,
            solver.gains,
            solver.atom_covariance,
        )
        variances = solver.variance, solver.variance * np.float32(solver.has_leverage)
        given = jax.device_put((*arrays, solver.bias, *variances, *solver.constants), device())
        given += coder.first, coder.limits, model.loss.tail, solver.tolerance, solver.sweeps, MOSTLY
        return traced.Terms._make((*given, model.rejected_share))

    def _tiles(self, batch: np.ndarray) -> list[slice]:
        return [slice(*each) for each in batches(0, len(batch), _tile_rows(batch.shape[1]))]

    def _code_tile(self, tile: np.ndarray) -> _Coded:
        """A short tile is padded to one of two sizes, since each size compiles for seconds."""
        full, whitened = _tile_rows(tile.shape[1]), self.model.whitened
        size = full if 4 * len(tile) > full else full // 4
        padded = tile if len(tile) == size else np.pad(tile, ((0, size - len(tile)), (0, 0)))
        values = jax.device_put(padded, device())
        rows = traced.code(self._terms, values, len(tile), self.coder.unconverged_share * len(tile))
        u = np.asarray(rows.u, np.float64)
        codes = whitened.origin + u @ whitened.lift
        if self.model.prior.nonneg:
            own = np.asarray(rows.own)
            u, codes = nonneg_codes(
                whitened, codes, own, np.asarray(rows.covariances)[own] if own.any() else u[:0]
            )
        return _Coded(values, rows, u, codes)

    def digest(self, batch: np.ndarray, evidence: Evidence | None = None) -> tuple[Summaries, np.ndarray]:
        if not self._takes(batch, evidence):
            return super().digest(batch, evidence)
        model, sizes = self.model, np.linalg.norm(self.model.root, axis=0)

        @_on_device()
        def digest(tile: slice) -> tuple[Summaries, np.ndarray]:
            _, rows, u, codes = self._code_tile(batch[tile])
            weight, loss = row_weights(model, np.asarray(rows.sums), np.asarray(rows.clip))
            given = map(floats, (u, weight, codes * weight[:, None] / sizes))
            shared, own, products, by_feature = jax.device_get(
                traced.summarise(rows, self._terms.basis, *given)
            )
            covariance = np.diag(shared) + unpack(own[None])[0]
            summaries = from_sums(model, model.whitened, u, weight, covariance, products, by_feature)
            return summaries, loss[: tile.stop - tile.start]

        summaries, losses = zip(*map_pieces(digest, self._tiles(batch)), strict=True)
        return reduce(add, summaries), np.concatenate(losses)

    def encode(self, batch: np.ndarray, scales: Scales, evidence: Evidence | None = None) -> Split:
        if not self._takes(batch, evidence) or len(self.model.regimes):
            return super().encode(batch, scales, evidence)
        model, outliers = self.model, np.zeros(batch.shape, np.float32)

        @_on_device()
        def encode(tile: slice) -> tuple[np.ndarray, ...]:
            (values, rows, u, codes), count = self._code_tile(batch[tile]), tile.stop - tile.start
            given = floats(u), floats(model.whitened.spread), (scales.features, scales.typical, scales.limits)
            found, sums, energies, variance = traced.split(rows, self._terms, values, *given)
            sums, room = np.asarray(sums)[:count], found.size // _LISTED_SHARE
            if (n_outliers := int(sums[:, 1].sum())) <= room:
                places, sizes = jax.device_get(traced.listed(found, room))
                outliers[tile].reshape(-1)[places[:n_outliers]] = sizes[:n_outliers]
            else:
                outliers[tile] = np.asarray(found)[:count]
            has_gaps = sums[:, 0].sum() < count * model.known.sum()
            variance = np.asarray(variance, np.float32)[:count] if has_gaps else np.zeros((1, 1), np.float32)
            return codes[:count], np.asarray(energies)[:count], sums, variance

        return self._joined(outliers, map_pieces(encode, self._tiles(batch)))


def _tile_rows(n_features: int) -> int:
    return 1 << max((TILE_ENTRIES // n_features).bit_length() - 1, 4)
