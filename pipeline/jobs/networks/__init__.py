"""A dictionary of a network's motifs, and the edges and link scores that it gives."""
