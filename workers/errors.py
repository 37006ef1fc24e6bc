"""The two ways in which a command fails. Each message is a single line that is shown to the user."""


class UnusableInputError(Exception):
    """The input is invalid or can't be worked on. The command exits with status 2."""


class InfrastructureError(Exception):
    """This machine can't do the work. The command exits with status 1, and the message says how to fix it."""


class DiskFullError(InfrastructureError):
    """The disk is full, so there is no point in going on to other work."""
