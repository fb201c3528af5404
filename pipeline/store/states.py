"""The learner's state: one folder of plain arrays for each commit that changed it."""

from __future__ import annotations

import io
import zipfile
from dataclasses import dataclass

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.store.places import Place

STATES = "state"


@dataclass(frozen=True)
class StateFolder:
    place: Place
    name: str

    def _key(self, name: str) -> str:
        return f"{STATES}/{self.name}/{name}.npz"

    def names(self) -> list[str]:
        found = self.place.names(f"{STATES}/{self.name}")
        return [name.removesuffix(".npz") for name in found if name.endswith(".npz")]

    def write(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        self.place.put(self._key(name), buffer.getbuffer())

    def read(self, name: str) -> dict[str, np.ndarray]:
        try:
            with np.load(io.BytesIO(self.place.get(self._key(name)) or b""), allow_pickle=False) as arrays:
                return dict(arrays)
        except (zipfile.BadZipFile, EOFError, ValueError):
            raise self._damaged(self._key(name)) from None

    def write_features(self, features: slice, arrays: dict[str, np.ndarray]) -> None:
        """Arrays whose last axis is this range of features."""
        self.write(f"features-{features.start}-{features.stop}", arrays)

    def read_features(self, features: slice) -> dict[str, np.ndarray]:
        """Any range of features, however they were divided when they were written."""
        ranges = sorted(
            tuple(map(int, name.split("-")[1:])) for name in self.names() if name.startswith("features-")
        )
        pieces, covered = [], 0
        for first, last in ranges:
            wanted = slice(max(features.start, first) - first, min(features.stop, last) - first)
            if wanted.start < wanted.stop:
                whole = self.read(f"features-{first}-{last}")
                pieces.append(
                    {name: np.ascontiguousarray(values[..., wanted]) for name, values in whole.items()}
                )
                covered += wanted.stop - wanted.start
        if covered != features.stop - features.start:
            raise self._damaged(self._key("features-*"))
        if len(pieces) == 1:
            return pieces[0]
        return {name: np.concatenate([piece[name] for piece in pieces], axis=-1) for name in pieces[0]}

    def _damaged(self, key: str) -> OrmfError:
        return OrmfError(
            f"{key} of {self.place.label} is missing or damaged; restore it, or give --overwrite."
        )
