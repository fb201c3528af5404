"""Which cells and pixels of a frame are foreground."""
