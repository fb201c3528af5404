"""The result store: its format, and the protocol by which a run commits to it."""
