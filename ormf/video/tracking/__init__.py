"""From the regions of each frame to objects: tracklets, then how many objects each holds, then which is which."""
