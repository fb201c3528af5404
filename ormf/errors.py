"""The error that users are meant to read."""


class OrmfError(ValueError):
    """A refusal. Its message is one line that gives the cause and the remedy."""
