"""From an older format. It adds files and changes none, and takes effect with the run's first commit."""

from __future__ import annotations

from ormf.pipeline.store import checksums
from ormf.pipeline.store.arrays import StoredArray
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import FORMAT_VERSION, Record


def migrate(place: Place, record: Record) -> None:
    """The caller saves the ledger, which `Ledger.load` makes from the list of files of format 1."""
    record.format_version = FORMAT_VERSION
    if checksums.NAME not in record.arrays:  # nor does the root list them, should the record be lost
        like = record.array(place, "dictionary_version")
        empty = StoredArray(
            place, checksums.NAME, like.with_length(0).metadata | {"data_type": "uint32", "attributes": {}}
        )
        record.arrays[checksums.NAME] = empty.enlarged(like.shape, checksums.UNKNOWN).metadata
