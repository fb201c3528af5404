"""Time in the model. Each code, and each feature's residual, is a series with a memory and with cycles."""
