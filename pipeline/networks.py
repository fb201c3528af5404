"""The three network jobs, as Python functions."""

from ormf.pipeline.jobs.networks.jobs import learn, reconstruct, score

__all__ = ["learn", "reconstruct", "score"]
