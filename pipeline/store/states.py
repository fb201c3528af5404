"""The learner's state: one folder of plain arrays for each commit that changed it."""

from __future__ import annotations

import io
import re
import secrets
import zipfile
from dataclasses import dataclass

import numpy as np

from ormf.pipeline.store.places import STATES, Place

_OWN_NAME = re.compile(r"(\d-)?[0-9a-f]{12}")


@dataclass(frozen=True)
class StateFolder:
    place: Place
    name: str

    @classmethod
    def new(cls, place: Place) -> StateFolder:
        return cls(place, f"3-{secrets.token_hex(6)}")

    @classmethod
    def all_in(cls, place: Place) -> list[str]:
        return [name for name in place.names(STATES) if _OWN_NAME.fullmatch(name)]

    @property
    def format(self) -> int:
        """The store format that it was written in. A migration leaves a state to its job's `load`."""
        return int(self.name[0]) if "-" in self.name else 1

    def key(self, name: str) -> str:
        return f"{STATES}/{self.name}/{name}.npz"

    def names(self) -> list[str]:
        found = self.place.names(f"{STATES}/{self.name}")
        return [name.removesuffix(".npz") for name in found if name.endswith(".npz")]

    def write(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:  # before NumPy 2.2, `savez` cannot refuse to pickle
            for key, values in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, np.asanyarray(values), allow_pickle=False)
        self.place.put(self.key(name), buffer.getbuffer())

    def read(self, name: str) -> dict[str, np.ndarray]:
        try:
            with np.load(io.BytesIO(self.place.get(self.key(name)) or b""), allow_pickle=False) as arrays:
                # Format 1 under NumPy 2.1 holds an argument of `savez` as an array.
                return {key: arrays[key] for key in arrays if key != "allow_pickle"}
        except (zipfile.BadZipFile, EOFError, ValueError):
            raise self.place.damaged(self.key(name)) from None

    def read_features(self, features: slice) -> dict[str, np.ndarray]:
        """Any range of features from format 1, whose `features-FIRST-LAST` hold them along the last axis."""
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
            raise self.place.damaged(self.key("features-*"))
        if len(pieces) == 1:
            return pieces[0]
        return {name: np.concatenate([piece[name] for piece in pieces], axis=-1) for name in pieces[0]}
