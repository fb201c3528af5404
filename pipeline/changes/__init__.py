"""What is new in an input, and where the rows that a store holds lie in it now."""
