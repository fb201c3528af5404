"""The three steps, the start and growth under Poisson noise, on matrices that stay sparse."""
