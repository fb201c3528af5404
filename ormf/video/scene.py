"""A generated street with its true masks, for the demo, the tests and the benchmarks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

# Heights are shares of the frame's height, from the top. Widths use the same unit.
HORIZON, KERB, VERGE = 0.52, 0.66, 0.93
NOISE_LEVELS = 2.0
CAR_COLOURS = ((200, 45, 45), (235, 185, 40), (40, 95, 200), (235, 235, 230), (30, 150, 125), (230, 110, 35))
COAT_COLOURS = ((170, 40, 110), (25, 70, 160), (215, 80, 30), (30, 110, 70))


class _Canvas:
    """A picture that shapes are painted on, and the pixels that they cover."""

    def __init__(self, height: int, width: int, pixels_per_unit: float) -> None:
        self.y = ((np.arange(height) + 0.5) / pixels_per_unit)[:, None]
        self.x = ((np.arange(width) + 0.5) / pixels_per_unit)[None, :]
        self.colour = np.zeros((height, width, 3), np.float32)
        self.covered = np.zeros((height, width), bool)

    def _paint(self, where: np.ndarray, colour: tuple[float, ...]) -> None:
        self.colour[where] = colour
        self.covered |= where

    def box(self, top: float, bottom: float, left: float, right: float, colour: tuple[float, ...]) -> None:
        self._paint((self.y >= top) & (self.y < bottom) & (self.x >= left) & (self.x < right), colour)

    def oval(
        self, y: float, x: float, half_y: float, half_x: float, colour: tuple[float, ...], power: int = 2
    ) -> None:
        """Paint an ellipse, or with a higher `power` a box with round corners."""
        self._paint(((self.y - y) / half_y) ** power + ((self.x - x) / half_x) ** power <= 1, colour)


@dataclass(frozen=True)
class _Mover:
    """A sprite that crosses the frame again and again."""

    sprite: _Canvas
    top: int
    start: float
    speed: float
    lap: float

    def draw(self, frame: np.ndarray, mask: np.ndarray, time: int) -> None:
        height, width = self.sprite.covered.shape
        left = round((self.start + self.speed * time) % self.lap) - width
        first, last = max(left, 0), min(left + width, frame.shape[1])
        if first < last:
            rows = min(height, frame.shape[0] - self.top)
            inside = np.s_[:rows, first - left : last - left]
            place = np.s_[self.top : self.top + rows, first:last]
            np.copyto(frame[place], self.sprite.colour[inside], where=self.sprite.covered[inside][..., None])
            mask[place] |= self.sprite.covered[inside]


def _street(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    canvas, right = _Canvas(height, width, height), width / height
    haze = (canvas.y / HORIZON).clip(0, 1)[..., None]
    canvas.colour[:] = (1 - haze) * np.array([95, 150, 210]) + haze * np.array([205, 215, 220])
    walls = ((190, 140, 115), (205, 190, 160), (150, 160, 175), (175, 120, 110), (200, 175, 125))
    left = -0.03
    while left < right:
        across, top = rng.uniform(0.17, 0.26), rng.uniform(0.12, 0.33)
        canvas.box(top, HORIZON, left, left + across, walls[rng.integers(len(walls))])
        canvas.box(top - 0.012, top, left - 0.004, left + across + 0.004, (95, 80, 80))
        for y in np.arange(top + 0.03, HORIZON - 0.06, 0.07):
            for x in np.linspace(left + 0.025, left + across - 0.055, 3):
                canvas.box(y, y + 0.04, x, x + 0.03, (70, 90, 115) if rng.random() < 0.8 else (225, 210, 140))
        left += across + rng.uniform(0.01, 0.05)
    canvas.box(HORIZON, KERB, 0, right, (180, 175, 165))
    canvas.box(KERB, VERGE, 0, right, (105, 107, 112))
    canvas.box(KERB - 0.008, KERB, 0, right, (210, 208, 200))
    canvas.box(VERGE, 1, 0, right, (95, 140, 75))
    for x in np.arange(0.02, right, 0.16):
        canvas.box(0.79, 0.8, x, x + 0.08, (220, 218, 205))
    for x in np.arange(rng.uniform(0.1, 0.3), right, 0.47):
        canvas.box(0.44, HORIZON + 0.03, x - 0.008, x + 0.008, (95, 70, 50))
        for dy, dx in rng.normal(0, 0.022, (9, 2)):
            canvas.oval(0.4 + dy, x + dx, 0.035, 0.04, (65, rng.uniform(110, 140), 65))
    grain = ndimage.gaussian_filter(rng.normal(0, 8, (height, width)), 1.0)
    return (canvas.colour + (grain * (canvas.y > HORIZON))[..., None]).astype(np.float32)


def _car(height: int, colour: tuple[float, ...]) -> _Canvas:
    car = _Canvas(max(1, round(0.12 * height)), max(1, round(0.26 * height)), height)
    car.oval(0.04, 0.13, 0.04, 0.078, colour, power=4)
    car.oval(0.03, 0.13, 0.019, 0.062, (35, 55, 75), power=4)
    car.box(0.005, 0.05, 0.126, 0.134, colour)
    car.oval(0.072, 0.13, 0.028, 0.13, colour, power=6)
    for x in (0.06, 0.2):
        car.oval(0.097, x, 0.023, 0.023, (22, 22, 26))
        car.oval(0.097, x, 0.009, 0.009, (195, 195, 200))
    return car


def _walker(height: int, coat: tuple[float, ...]) -> _Canvas:
    walker = _Canvas(max(1, round(0.17 * height)), max(1, round(0.06 * height)), height)
    walker.box(0.1, 0.17, 0.011, 0.049, (40, 42, 62))
    walker.oval(0.074, 0.03, 0.042, 0.027, coat, power=4)
    walker.oval(0.018, 0.03, 0.018, 0.017, (110, 65, 40))
    return walker


def _movers(height: int, width: int, rng: np.random.Generator) -> list[_Mover]:
    """Return the walkers and cars, the farthest first. Those in one lane share a speed, so they never collide."""
    movers = []
    for coat, sign in zip(rng.permutation(COAT_COLOURS)[:3], (1, -1, 1), strict=True):
        lap, top = rng.uniform(1.2, 1.6) * width + 0.06 * height, round(rng.uniform(0.43, 0.47) * height)
        speed = sign * rng.uniform(0.004, 0.007) * height
        movers.append(_Mover(_walker(height, tuple(coat)), top, rng.uniform(0, lap), speed, lap))
    colours = iter(rng.permutation(CAR_COLOURS))
    for lane, speed in ((0.655, -0.013), (0.795, 0.018)):
        lap = 2.4 * width + 0.8 * height
        for place in (np.arange(3) + rng.uniform(0, 0.4, 3)) / 3:
            car = _car(height, tuple(next(colours)))
            movers.append(_Mover(car, round(lane * height), place * lap, speed * height, lap))
    return movers


def stream_scene(
    n_frames: int, height: int = 240, width: int = 320, seed: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each frame of `generate_scene` with its mask, one at a time."""
    rng = np.random.default_rng(seed)
    street, movers = _street(height, width, rng), _movers(height, width, rng)
    across = np.linspace(-1, 1, width)[:, None]
    for time in range(n_frames):
        frame, mask = street.copy(), np.zeros((height, width), bool)
        for mover in movers:
            mover.draw(frame, mask, time)
        # Daylight swells and warms, and a cloud dims one side and then the other.
        daylight = 0.92 + np.sin(time / 45) * np.array([0.14, 0.11, 0.06])
        frame *= (daylight + 0.06 * np.sin(time / 28 + 1) * across).astype(np.float32)
        frame += NOISE_LEVELS * rng.standard_normal(frame.shape, np.float32)
        yield np.rint(frame).clip(0, 255).astype(np.uint8), mask


def generate_scene(
    n_frames: int = 300, height: int = 240, width: int = 320, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Generate a street under changing light, with cars, walkers and sensor noise.

    Returns uint8 frames of shape (frame, y, x, 3) and boolean masks of shape (frame, y, x).
    """
    frames = np.empty((n_frames, height, width, 3), np.uint8)
    masks = np.empty((n_frames, height, width), bool)
    for index, (frame, mask) in enumerate(stream_scene(n_frames, height, width, seed)):
        frames[index], masks[index] = frame, mask
    return frames, masks
