"""What to learn from, and how the background follows light and the camera."""
