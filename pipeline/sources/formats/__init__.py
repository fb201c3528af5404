"""One adapter for each file format."""
