"""The three network jobs, as Python functions."""

from ormf.pipeline.jobs.networks.jobs import learn, reconstruct
from ormf.pipeline.jobs.networks.scores import score

__all__ = ["learn", "reconstruct", "score"]
