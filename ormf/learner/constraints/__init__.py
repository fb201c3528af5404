"""Constraints on the atoms. Each says how they are solved for, and which new ones it admits."""

from ormf.learner.constraints.ball import UnitBall
from ormf.learner.constraints.base import FREE, Constraint
from ormf.learner.constraints.nonneg import NonNegative
from ormf.learner.constraints.rank_one import NonNegativeRankOne, RankOne

__all__ = ["FREE", "Constraint", "NonNegative", "NonNegativeRankOne", "RankOne", "UnitBall"]
