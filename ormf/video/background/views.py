"""Between a moving camera's frames and the canvas on which its background is learned.

The canvas has the frame's shape. A transform is a 3 × 3 homography from a frame's (x, y, 1) to the canvas.
"""

from __future__ import annotations

import numpy as np


def is_fixed(transforms: np.ndarray) -> bool:
    return bool((transforms == np.eye(3)).all())


def as_seen(canvas: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """An image on the canvas, (y, x) or (y, x, channel), as the frame with this transform saw it."""
    if is_fixed(transform):
        return canvas
    import cv2  # most readers of a store never need it

    image, flags = canvas.squeeze(), cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    seen = cv2.warpPerspective(image, transform, image.shape[1::-1], None, flags, cv2.BORDER_REPLICATE)
    return seen.reshape(canvas.shape)
