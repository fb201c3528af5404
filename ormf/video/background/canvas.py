"""Between a moving camera's frames and the canvas on which its background is learned.

The canvas has the frame's shape. A transform is a 3 × 3 homography from a frame's (x, y, 1) to the canvas.
"""

from __future__ import annotations

import cv2
import numpy as np

from ormf.kernels.compiling import kernel
from ormf.kernels.threads import share_out
from ormf.video.grid import GAP, LARGEST, STEPS, Grid, widen
from ormf.warping import as_seen, is_fixed

_COMPARED, _STEADY = 16, 0.9  # pictures, and the share of them that must agree
_MOSTLY = 0.75
_RIM = 4  # cells
_SAME, _SHARP = 10 * STEPS, 50 * STEPS


def in_pixels(transforms: np.ndarray, grid: Grid) -> np.ndarray:
    """Convert (..., 3, 3) transforms between cells to transforms between pixels."""
    if is_fixed(transforms):
        return transforms.astype(np.float32)
    middle = (grid.cell - 1) / 2
    to_pixels = np.array([[grid.cell, 0, middle], [0, grid.cell, middle], [0, 0, 1]])
    return (to_pixels @ transforms @ np.linalg.inv(to_pixels)).astype(np.float32)


def onto_canvas(image: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Warp a (y, x, channel) image onto the canvas."""
    size = image.shape[1::-1]
    moved = cv2.warpPerspective(image, transform, size, None, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE)
    return moved.reshape(image.shape)


def stabilise(picture: np.ndarray, transform: np.ndarray) -> None:
    """Move a working picture onto the canvas, in place. What is out of view becomes a gap."""
    in_view = np.ones(picture.shape[1:], np.uint8)
    if picture.min() == GAP:
        in_view[widen(picture.min(axis=0) == GAP, 2)] = 0  # interpolation spreads a gap so far
    shown = cv2.warpPerspective(in_view, transform, in_view.shape[::-1], None, cv2.INTER_NEAREST)
    moved = onto_canvas(cv2.merge(list(picture)).astype(np.float32), transform)  # thrice as fast as in int16
    _round_shown(moved.reshape(-1), shown.reshape(-1), picture.reshape(3, -1))


@kernel
def _round_shown(values: np.ndarray, shown: np.ndarray, planes: np.ndarray) -> None:
    for plane in range(3):
        for j in range(len(shown)):
            value = np.int32(min(max(np.rint(values[np.uint64(3 * j + plane)]), -LARGEST), LARGEST))
            planes[plane, j] = value if shown[j] else GAP


def _matches(picture: np.ndarray, other: np.ndarray) -> np.ndarray:
    red, green, blue = map(cv2.absdiff, picture, other)
    return np.maximum(np.maximum(red, green), blue) <= _SAME


def find_overlay(pictures: np.ndarray) -> np.ndarray:
    """Return a picture of what stays put in a moving camera's frames and has a sharp edge or reaches their border."""
    some = pictures[:: 1 + len(pictures) // _COMPARED]
    usual = np.sort(some, axis=0)[len(some) // 2]
    is_steady = np.mean([_matches(picture, usual) for picture in some], axis=0) >= _STEADY
    is_sharp = (
        cv2.morphologyEx(usual[1].astype(np.float32), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > _SHARP
    )
    labels = cv2.connectedComponents(is_steady.view(np.uint8))[1]
    held = np.concatenate([labels[is_sharp], labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    return np.where(is_steady & np.isin(labels, held), usual, np.int16(GAP))


def under_overlay(picture: np.ndarray, overlay: np.ndarray) -> np.ndarray:
    """Mark the (y, x) cells in which a picture shows the overlay, and those next to them."""
    return widen(_matches(picture, overlay), 1)


def stabilise_all(pictures: np.ndarray, transforms: np.ndarray, overlay: np.ndarray) -> None:
    """Move pictures onto the canvas, in place, with gaps where the overlay hides the scene.

    Where little else is ever seen there is no gap, since a clear sky also stays put.
    """
    covered, has_overlay = np.zeros(pictures[:, 0].shape, bool), (overlay != GAP).any()

    def work(i: int, _: int) -> None:
        if has_overlay:
            cells = under_overlay(pictures[i], overlay).view(np.uint8)
            covered[i] = cv2.warpPerspective(cells, transforms[i], cells.shape[::-1], None, cv2.INTER_NEAREST)
        stabilise(pictures[i], transforms[i])

    share_out(work, len(pictures), 1, pictures.size)
    covered &= covered.sum(axis=0) <= _MOSTLY * (pictures[:, 0] != GAP).sum(axis=0)
    np.copyto(pictures, GAP, where=covered[:, None])


def mask_as_seen(
    cells: np.ndarray, transform: np.ndarray, picture: np.ndarray, overlay: np.ndarray
) -> np.ndarray:
    """Return a (y, x) mask on the canvas as a picture saw it, from 0 to 255, without what belongs to the camera."""
    mask = as_seen(cells * np.uint8(255), transform, cv2.INTER_LINEAR)
    mask[under_overlay(picture, overlay)] = 0
    for side in mask, mask[::-1], mask.T, mask.T[::-1]:  # a sensor's outermost lines are often wrong
        np.minimum(side[:_RIM], side[_RIM], out=side[:_RIM])
    return mask
