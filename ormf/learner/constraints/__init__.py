"""Constraints on the factors. Each says how codes are solved for, and how atoms are."""

from ormf.learner.constraints.ball import UnitBall
from ormf.learner.constraints.base import Constraint
from ormf.learner.constraints.nonneg import NonNegative
from ormf.learner.constraints.rank_one import NonNegativeRankOne, RankOne

__all__ = ["Constraint", "NonNegative", "NonNegativeRankOne", "RankOne", "UnitBall"]
