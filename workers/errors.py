"""The two ways in which a command fails. Each message is one line, for a person."""


class UnusableInputError(Exception):
    """What we were given can't be worked on: exit status 2."""


class InfrastructureError(Exception):
    """This machine can't do the work: exit status 1. The message says how to fix it."""


class DiskFullError(InfrastructureError):
    """No other work would fare better until there is room."""
