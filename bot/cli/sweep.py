"""`sweep`: one sweep, now."""

from bot.cli.record import opened_record


def sweep() -> None:
    """Try each reproduced issue on the versions that are new, tell what changed, and wait for the end."""
    from bot.cli.sweeping import sweep_now
    from bot.jobs import default_matrix
    from bot.settings import ServerSettings

    settings, matrix = ServerSettings.load(), default_matrix()
    with opened_record(may_be_new=True) as database:
        sweep_now(settings, matrix, database)
