"""What may be said about a separation."""

from __future__ import annotations

from dataclasses import dataclass

from ormf.errors import OrmfError
from ormf.settings import LearnerSettings

DEFAULT_RANK = 8
DEFAULT_ABSORB_AFTER = 3000
SEGMENT_FRAMES, SAMPLES = 256, 32


@dataclass(frozen=True)
class VideoSettings:
    rank: int = DEFAULT_RANK
    absorb_after: int = DEFAULT_ABSORB_AFTER
    """Frames after which something that has stopped becomes background."""
    segment_frames: int = SEGMENT_FRAMES
    look_ahead: int = 1024
    """Frames from which the first background of a scene is made."""
    samples: int = SAMPLES
    """Frames of each segment that are learned from."""

    def __post_init__(self) -> None:
        LearnerSettings(rank=self.rank)
        if not self.absorb_after >= 1:
            raise OrmfError(
                f"absorb_after is a number of frames from 1, not {self.absorb_after}; or leave it out."
            )

    @property
    def longest_segment(self) -> int:
        """The most frames in a segment, since a short remainder joins the one before it."""
        return self.segment_frames * 3 // 2

    def first_samples(self, n_cells: int) -> int:
        """Return how many frames make a scene's first background. Small ones are cheap, and more find what is seldom
        seen.
        """
        return self.samples * 3 // (1 if n_cells <= 40_000 else 2)
