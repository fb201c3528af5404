"""A result in the formats of other programs: MP4, PNG frames, CSV and Parquet."""
