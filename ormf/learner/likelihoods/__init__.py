"""The laws of the noise. Each has its own model, summaries and three steps, behind one interface."""
