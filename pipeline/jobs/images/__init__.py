"""Impulse noise and masked pixels, removed by a dictionary of an image's own patches."""
