"""Tables. A format gives only its columns; what they mean is worked out here, once for all formats."""

from ormf.pipeline.sources.tables.names import is_time_name

__all__ = ["is_time_name"]
