"""What differs between kinds of data: matrices, video, images and networks."""
