"""The errors that the tools print as a message, without a traceback."""


class SetupError(RuntimeError):
    """Something could not be installed or started. The message says what, and what to do."""


class CommandError(SetupError):
    """A program ended with a failure. The message holds what it printed."""
