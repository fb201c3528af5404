"""A picture on a moving camera's canvas, as one of its frames saw it.

A transform is a 3 × 3 homography from a frame's (x, y, 1) to the canvas, which has the frame's shape.
"""

from __future__ import annotations

import cv2
import numpy as np


def is_fixed(transforms: np.ndarray) -> bool:
    return bool((transforms == np.eye(3)).all())


def as_seen(canvas: np.ndarray, transform: np.ndarray, method: int = cv2.INTER_CUBIC) -> np.ndarray:
    """An image on the canvas, (y, x) or (y, x, channel), as the frame with this transform saw it."""
    if is_fixed(transform):
        return canvas
    image, flags = canvas.squeeze(), method | cv2.WARP_INVERSE_MAP
    seen = cv2.warpPerspective(image, transform, image.shape[1::-1], None, flags, cv2.BORDER_REPLICATE)
    return seen.reshape(canvas.shape)
